"""A task's parameters: which ones the app injects, and how the rest travel."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple, get_type_hints

import msgspec

from litestar_queues.encoding.codec import Codec, to_text, to_texts
from litestar_queues.encoding.needs import is_dependency, need_of
from litestar_queues.errors import ConfigurationError, PayloadError

_split_payload = msgspec.json.Decoder(tuple[list[msgspec.Raw], dict[str, msgspec.Raw]]).decode


class UnresolvedAnnotationError(ConfigurationError):
    """An annotation names something that does not exist, or not yet."""


class _Shape(NamedTuple):
    """The codecs for calls with so many positional arguments and these keywords."""

    positional: list[Codec]
    keyword: dict[str, Codec]


class Signature:
    """Turns a call into a payload, ``[args, kwargs]`` in JSON, and back."""

    def __init__(self, function: Callable[..., Any], task_name: str, hint_for: Callable[[str], str]) -> None:
        self._hint_for = hint_for
        self._task_name = task_name
        self._label = f"The arguments of {task_name!r}"
        self._whole = inspect.signature(function)
        self._hints = _type_hints(function, task_name)
        parameters = self._whole.parameters
        self.dependencies = {
            name: need_of(each, self._hints.get(name, Any))
            for name, each in parameters.items()
            if is_dependency(each, self._hints.get(name))
        }
        self._given = self._whole.replace(
            parameters=[each for name, each in parameters.items() if name not in self.dependencies]
        )
        self._codecs = {
            name: Codec(self._hints.get(name, Any), f"The argument {name!r} of {task_name!r}")
            for name in self._given.parameters
        }
        self._shape = lru_cache(maxsize=256)(self._find_shape)
        self.result = Codec(self._hints.get("return", Any), f"The result of {task_name!r}")

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        positional, keyword = self._shape(len(args), *kwargs)
        checked_args = list(map(Codec.check, positional, args))
        checked_kwargs = {name: keyword[name].check(value) for name, value in kwargs.items()} if kwargs else {}
        return to_text((checked_args, checked_kwargs), self._label)

    def encode_many(self, calls: Iterable[Sequence[Any]]) -> list[str]:
        calls = list(calls)
        with suppress(PayloadError):  # Going one by one finds the call to blame.
            if self._are_exact(calls):
                return to_texts(zip(calls, repeat({})), self._label)
        payloads: list[str] = []
        try:
            for args in calls:
                if not isinstance(args, tuple | list):
                    raise PayloadError(f"Expected a tuple of arguments such as (value,), not a {type(args).__name__}.")
                payloads.append(self.encode(args, {}))
        except PayloadError as error:
            raise PayloadError(f"Call {len(payloads)}, counting from 0: {error}") from None
        return payloads

    def decode(self, payload: str) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = _split_payload(payload)
        positional, keyword = self._shape(len(args), *kwargs)
        if kwargs:
            kwargs = {name: keyword[name].decode(raw) for name, raw in kwargs.items()}
        return list(map(Codec.decode, positional, args)), kwargs

    def codecs(self, count: int, *keywords: str) -> tuple[list[Codec], dict[str, Codec]]:
        """Return what carries each argument of a call with so many positional ones and these keywords."""
        return self._shape(count, *keywords)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return self._given.bind(*args, **kwargs).arguments

    def with_dependencies(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], dependencies: Mapping[str, Any]
    ) -> inspect.BoundArguments:
        call = self._whole.bind_partial()
        call.arguments.update(self.by_name(args, kwargs), **dependencies)
        call.apply_defaults()
        return call

    def _are_exact(self, calls: list[Sequence[Any]]) -> bool:
        """Whether the calls are tuples of one length, whose values need no trial trip."""
        if set(map(type, calls)) != {tuple} or len(set(map(len, calls))) != 1:
            return False
        codecs = self._shape(len(calls[0])).positional
        return all(set(map(type, map(itemgetter(at), calls))) <= codec.exact_types for at, codec in enumerate(codecs))

    def _find_shape(self, count: int, *keywords: str) -> _Shape:
        try:
            bound = self._given.bind(*range(count), **{name: name for name in keywords})
        except TypeError as error:
            expected = ", ".join(self._given.parameters)
            hint = "".join(self._hint_for(name) for name in keywords if name not in self._given.parameters)
            if self._given.parameters.keys() & {"db_session", "queue_service"}:
                hint += " Annotate a parameter that the app should fill with NamedDependency[...]."
            raise PayloadError(f"{self._label} do not fit {self._task_name}({expected}): {error}.{hint}") from None
        codecs = {
            place: self._codecs[name]
            for name, places in bound.arguments.items()
            for place in (places if isinstance(places, tuple | dict) else [places])
        }
        return _Shape([codecs[index] for index in range(count)], {name: codecs[name] for name in keywords})


def _type_hints(function: Callable[..., Any], task_name: str) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    except NameError as error:
        raise UnresolvedAnnotationError(
            f"The annotations of task {task_name!r} cannot be resolved: {error}. "
            "Import or define that name at the top of the task's module, outside `if TYPE_CHECKING:`."
        ) from None
