"""A task's parameters: which ones the app injects, and how the rest travel."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, repeat
from operator import call, is_, itemgetter
from types import GenericAlias
from typing import Annotated, Any, NamedTuple, get_type_hints

import msgspec
from litestar.utils.signature import get_fn_type_hints

from litestar_queues.encoding.annotations import signature_namespace as signature_namespace
from litestar_queues.encoding.codec import Codec, ResultCodec, to_text, to_texts
from litestar_queues.encoding.forms import MISFITS
from litestar_queues.encoding.needs import is_dependency, need_of
from litestar_queues.encoding.plain import TYPE_MARK, UNSET_MARK, encode_as_stored
from litestar_queues.errors import ConfigurationError, PayloadError

_UNSET_LIST = re.compile(rf',"{UNSET_MARK}":\[[^]]*]')
_NO_KEYWORDS = Annotated[dict[str, Any], msgspec.Meta(max_length=0)]
_CALLS_AT_ONCE = 256
_split_payload = msgspec.json.Decoder(tuple[list[msgspec.Raw], dict[str, msgspec.Raw]]).decode


class UnresolvedAnnotationError(ConfigurationError):
    """An annotation names something that does not exist, or not yet."""


class _Shape(NamedTuple):
    """The codecs for calls with so many positional arguments and these keywords."""

    positional: list[Codec]
    keyword: dict[str, Codec]
    tests: list[Callable[[Any], bool]]
    """Each codec's ``is_plain``, in the order of the call."""
    readers: list[Callable[[Any], Any]]
    """Each positional codec's ``read``."""
    read_payload: Callable[[str], Any] | None
    """Reads a whole payload of this shape in one call, where msgspec can."""


class Signature:
    """Turns a call into a payload, ``[args, kwargs]`` in JSON, and back."""

    def __init__(self, function: Callable[..., Any], task_name: str, hint_for: Callable[[str], str]) -> None:
        self._hint_for = hint_for
        self._task_name = task_name
        self._label = f"The arguments of {task_name!r}"
        self._whole = inspect.signature(function)
        try:
            self._read_annotations(_type_hints(function))
        except NameError as error:
            raise UnresolvedAnnotationError(
                f"The annotations of task {task_name!r} cannot be resolved: {error}. Import that name outside "
                "`if TYPE_CHECKING:`, or add it to the app's signature_namespace."
            ) from None
        self._shape = lru_cache(maxsize=256)(self._find_shape)
        self._read_like_last: Callable[[str], Any] | None = None

    def _read_annotations(self, hints: dict[str, Any]) -> None:
        task_name, self._hints = self._task_name, hints
        parameters = self._whole.parameters
        self.dependencies = {
            name: need_of(each, self._hints.get(name, Any))
            for name, each in parameters.items()
            if is_dependency(each, self._hints.get(name))
        }
        self.parameters = {name: each for name, each in parameters.items() if name not in self.dependencies}
        """Those that a call gives, as opposed to the app."""
        self.given = inspect.Signature(list(self.parameters.values()))
        self._codecs = {
            name: Codec.of(self._hints.get(name, Any), f"The argument {name!r} of {task_name!r}")
            for name in self.parameters
        }
        self.decode_whole = (
            self._decode_whole if any(each.has_fields for each in self._codecs.values()) else self.decode
        )
        """Does as ``decode`` does, but raises if that drops a field. A job must not run on a part of its data."""
        self.result = ResultCodec.of(self._hints.get("return", Any), f"The result of {task_name!r}")

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        positional, keyword, tests, _, _ = self._shape(len(args), *kwargs)
        try:
            if all(map(call, tests, [*args, *kwargs.values()] if kwargs else args)):
                return to_text(([*args], kwargs), self._label)
        except (AttributeError, PayloadError, *MISFITS):
            pass  # The codecs find the argument to blame.
        checked_args = list(map(Codec.check, positional, args))
        checked_kwargs = {name: keyword[name].check(value) for name, value in kwargs.items()} if kwargs else {}
        return to_text((checked_args, checked_kwargs), self._label)

    def encode_many(self, calls: Iterable[Sequence[Any]]) -> list[str]:
        calls = list(calls)
        with suppress(PayloadError):  # Going one by one finds the call to blame.
            if set(map(type, calls)) == {tuple} and len(set(map(len, calls))) == 1:
                # Each part is checked and written while it is in the processor's cache.
                parts = (calls[start : start + _CALLS_AT_ONCE] for start in range(0, len(calls), _CALLS_AT_ONCE))
                return list(chain.from_iterable(map(self._encode_alike, parts)))
        payloads: list[str] = []
        try:
            for args in calls:
                if not isinstance(args, tuple | list):
                    raise PayloadError(f"Expected a tuple of arguments such as (value,), not a {type(args).__name__}.")
                payloads.append(self.encode(args, {}))
        except PayloadError as error:
            raise PayloadError(f"Call {len(payloads)}, counting from 0: {error}") from None
        return payloads

    def _encode_alike(self, calls: list[Sequence[Any]]) -> list[str]:
        given = [list(map(itemgetter(place), calls)) for place in range(len(calls[0]))]
        checked = list(map(Codec.check_many, self._shape(len(given)).positional, given))
        rows = calls if all(map(is_, checked, given)) else zip(*checked, strict=True)
        return to_texts(zip(rows, repeat({})), self._label)

    def _decode_whole(self, payload: str) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = given = self.decode(payload)
        try:  # Mostly the values are written as they were stored.
            written = encode_as_stored(given).decode()
            if written == payload or written == _UNSET_LIST.sub("", payload):
                return given
        except MISFITS:
            pass
        stored_args, stored_kwargs = msgspec.json.decode(payload)
        positional, keyword = self.codecs(len(args), *kwargs)
        for codec, data, value in zip(positional, stored_args, args, strict=True):
            codec.check_whole(data, value)
        for name, value in kwargs.items():
            keyword[name].check_whole(stored_kwargs[name], value)
        return given

    def decode(self, payload: str) -> tuple[list[Any], dict[str, Any]]:
        is_unmarked = TYPE_MARK not in payload
        if is_unmarked and (read := self._read_like_last):
            try:  # The calls of a task mostly have one shape.
                args, kwargs = read(payload)
                return [*args], kwargs
            except MISFITS:
                pass
        args, kwargs = _split_payload(payload)
        shape = self._shape(len(args), *kwargs) if kwargs else self._shape(len(args))
        self._read_like_last = None
        if is_unmarked:
            try:
                by_name = {name: shape.keyword[name].read(raw) for name, raw in kwargs.items()} if kwargs else kwargs
                by_place, self._read_like_last = [*map(call, shape.readers, args)], shape.read_payload
                return by_place, by_name
            except MISFITS:
                pass  # `decode` reads zones too, and words the error.
        by_name = {name: shape.keyword[name].decode(raw) for name, raw in kwargs.items()}
        return list(map(Codec.decode, shape.positional, args)), by_name

    def annotation_of(self, parameter: str) -> Any:
        return self._hints.get(parameter, Any)

    def can_read(self, parameter: str, other: "Signature", source: str) -> bool:
        """Whether a parameter gets what was stored for one of another signature as that one would."""
        is_alike = self.annotation_of(parameter) == other.annotation_of(source)
        return is_alike or self._codecs[parameter].can_read(other._codecs[source])

    def codecs(self, count: int, *keywords: str) -> tuple[list[Codec], dict[str, Codec]]:
        """Return what carries each argument of a call with so many positional ones and these keywords."""
        return self._shape(count, *keywords)[:2]

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return self.given.bind(*args, **kwargs).arguments

    def with_dependencies(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], dependencies: Mapping[str, Any]
    ) -> inspect.BoundArguments:
        bound = self._whole.bind_partial()
        bound.arguments.update(self.by_name(args, kwargs), **dependencies)
        bound.apply_defaults()
        return bound

    def _find_shape(self, count: int, *keywords: str) -> _Shape:
        try:
            bound = self.given.bind(*range(count), **{name: name for name in keywords})
        except TypeError as error:
            expected = ", ".join(self.parameters)
            hint = "".join(self._hint_for(name) for name in keywords if name not in self.parameters)
            if self.parameters.keys() & {"db_session", "queue_service"}:
                hint += " Annotate a parameter that the app should fill with NamedDependency[...]."
            raise PayloadError(f"{self._label} do not fit {self._task_name}({expected}): {error}.{hint}") from None
        codecs = {
            place: self._codecs[name]
            for name, places in bound.arguments.items()
            for place in (places if isinstance(places, tuple | dict) else [places])
        }
        positional = [codecs[index] for index in range(count)]
        readers, read_payload = [each.read for each in positional], None if keywords else _payload_reader(positional)
        keyword = {name: codecs[name] for name in keywords}
        tests = [each.is_plain for each in (*positional, *keyword.values())]
        return _Shape(positional, keyword, tests, readers, read_payload)


def _payload_reader(positional: list[Codec]) -> Callable[[str], Any] | None:
    decoders = [each.decoder for each in positional if each.decoder]
    if len(decoders) < len(positional):
        return None
    arguments = GenericAlias(tuple, tuple(each.type for each in decoders))
    hook = decoders[0].dec_hook if decoders else None  # Every codec's hook reads any type.
    return msgspec.json.Decoder(GenericAlias(tuple, (arguments, _NO_KEYWORDS)), dec_hook=hook).decode


def innermost(function: Callable[..., Any]) -> Any:
    """Return the function inside any decorators and partials."""
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, partial) else function


def _type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(inspect.unwrap(function), partial):
        function = innermost(function)
    try:
        return get_type_hints(function, include_extras=True)
    except NameError:
        if function.__module__ not in sys.modules:
            raise
        # The module's own names come first: another app in this process may give one of them another meaning.
        return get_fn_type_hints(function, signature_namespace | innermost(function).__globals__)
