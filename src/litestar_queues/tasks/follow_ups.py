"""Whether a task that is named in ``on_failure`` can take what it will be given."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, get_type_hints

from litestar_queues.encoding.plain import one
from litestar_queues.encoding.sameness import same
from litestar_queues.encoding.signature import Signature, innermost
from litestar_queues.errors import ConfigurationError, PayloadError


class _Task(Protocol):
    name: str

    @property
    def function(self) -> Callable[..., Any]: ...
    @property
    def signature(self) -> Signature: ...


def check_takes_job_id(alert: _Task) -> None:
    try:
        alert.signature.encode((1,), {})
    except PayloadError as error:
        raise ConfigurationError(f"QueueConfig(on_failure=) must take a job's id, which is an int. {error}") from None


def check_takes_same_arguments(task: _Task, follow_up: _Task, option: str = "on_failure") -> None:
    """Raise unless every call of ``task``, by position or by name, is also a call of ``follow_up``."""
    given, taken = task.signature.given, follow_up.signature.given
    try:
        for args, kwargs in _extreme_calls(given):
            taken.bind(*args, **kwargs)
        _check_pairs(given, taken, _classes(task), _classes(follow_up))
        _check_annotations(task.signature, follow_up.signature)
    except TypeError as error:
        raise ConfigurationError(
            f"The {option} task {follow_up.name!r} gets the arguments of {task.name}({', '.join(given.parameters)}) "
            f"and cannot take them: {error}. Give it the same parameters, with the same annotations."
        ) from None


def _extreme_calls(signature: inspect.Signature) -> list[tuple[list[str], dict[str, str]]]:
    """Return the longest and the shortest call, each as far as can be by position, and by name."""
    named = [each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    calls = []
    for passed in (named, [each for each in named if each.default is each.empty]):
        for last_by_position in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.POSITIONAL_ONLY):
            args = [each.name for each in passed if each.kind <= last_by_position]
            calls.append((args, {each.name: each.name for each in passed if each.name not in args}))
    return calls


def _check_pairs(
    given: inspect.Signature, taken: inspect.Signature, sent: dict[str, type], wanted: dict[str, type]
) -> None:
    """Raise if an argument would reach a parameter of another name or class, or none."""
    kinds = {each.kind for each in taken.parameters.values()}
    for each in given.parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.kind not in kinds:
            raise TypeError(f"it has nothing for {each.replace(annotation=each.empty)}")
    args, kwargs = _extreme_calls(given)[0]
    for name, source in taken.bind(*args, **kwargs).arguments.items():
        if not isinstance(source, str):
            continue
        if source != name and source in taken.parameters:
            raise TypeError(f"{source!r} is in another place")
        default, other = given.parameters[source].default, taken.parameters[name].default
        if default is not inspect.Parameter.empty and not (default is other or same(other, default)):
            raise TypeError(f"{name!r} has another default, which it would get where a call leaves that out")
        ours, theirs = sent.get(source), wanted.get(name)
        if ours and theirs and theirs not in ours.__mro__ and (ours, theirs) != (int, float):
            raise TypeError(f"{name!r} is {one(theirs)}, not {one(ours)}")
        if ours and theirs and theirs is not object and (lost := _annotated_names(ours) - _annotated_names(theirs)):
            raise TypeError(f"{name!r} is {one(theirs)}, which lacks the field {min(lost)!r}")


def _check_annotations(given: Signature, taken: Signature) -> None:
    """Raise if an argument would arrive as its stored JSON, for lack of an annotation."""
    rest = {each.kind: name for name, each in taken.parameters.items()}
    pairs = [
        (rest[each.kind], name)
        for name, each in given.parameters.items()
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    for args, kwargs in _extreme_calls(given.given):
        for name, sources in taken.by_name(args, kwargs).items():
            pairs += [(name, source) for source in ([sources] if isinstance(sources, str) else sources)]
    for name, source in pairs:
        if not taken.can_read(name, given, source):
            raise TypeError(f"{name!r} does not name the type of {source!r}, and would get its plain JSON")


def _annotated_names(kind: type) -> set[str]:
    return {name for each in kind.__mro__ for name in inspect.get_annotations(each)}


def _classes(task: _Task) -> dict[str, type]:
    """Return the annotations that are plain classes. Whether others fit shows only in a value."""
    with suppress(NameError):
        hints = get_type_hints(innermost(task.function))
        return {name: each for name, each in hints.items() if isinstance(each, type) and each is not Any}
    return {}
