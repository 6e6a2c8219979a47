"""Context variables that travel with a job, from the code that enqueues it to its task."""

from collections.abc import Collection
from contextvars import Context, ContextVar, copy_context
from functools import cache
from typing import Any

import msgspec

from litestar_queues.encoding.codec import Codec, to_text
from litestar_queues.errors import ConfigurationError

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def check_variables(given: object) -> tuple[ContextVar[Any], ...]:
    by_name: dict[str, ContextVar[Any]] = {}
    for each in given if isinstance(given, list | tuple | set | frozenset) else [given]:
        if not isinstance(each, ContextVar):
            raise ConfigurationError(f"propagate must list ContextVar objects, not a {type(each).__name__}.")
        if by_name.setdefault(each.name, each) is not each:
            raise ConfigurationError(f"propagate has two variables named {each.name!r}. Give each a name of its own.")
    return tuple(by_name.values())


def capture(variables: Collection[ContextVar[Any]]) -> str | None:
    """Return the values of those variables that are set, as they are stored."""
    context = copy_context()
    values = {each.name: _codec(each.name).check(context[each]) for each in variables if each in context}
    return to_text(values, "The propagated context") if values else None


def restore(variables: Collection[ContextVar[Any]], stored: str) -> None:
    """Set the variables to their stored values. Raise if any value has no variable here, or cannot be read."""
    values = _split(stored)
    for each in variables:
        if each.name in values:
            each.set(_codec(each.name).decode(values.pop(each.name)))
    if values:
        raise ConfigurationError(
            f"The job was enqueued with the context variable {min(values)!r}, which this worker cannot set. "
            "Add it to QueueConfig(propagate=)."
        )


def context_without(variables: Collection[ContextVar[Any]]) -> Context:
    """Copy the current context but for these variables, so that no job sees a value that its caller did not have."""
    context = Context()
    for variable, value in copy_context().items():
        if variable not in variables:
            context.run(variable.set, value)
    return context


@cache
def _codec(name: str) -> Codec:
    return Codec.of(Any, f"The context variable {name!r}")
