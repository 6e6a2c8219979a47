"""How each kind of annotation is written as JSON data and read back, where msgspec alone would alter a value."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from litestar_queues.encoding import enums
from litestar_queues.encoding.plain import (
    IP_TYPES,
    MADE,
    TEXT_TYPES,
    TYPE_MARK,
    Misfit,
    cannot_store,
    encode,
    mark_of,
    marked,
    nearest_data,
    nearest_json,
    one,
    read_zoned,
    zone_of,
)
from litestar_queues.encoding.sameness import SCALARS, same

MISFITS = (msgspec.MsgspecError, TypeError, ValueError, OverflowError)
"""What msgspec, a form or a class's own constructor raises for a value that does not fit."""

COLLECTIONS = (list, tuple, set, frozenset, deque)

_MAPPING_NAMES: dict[tuple[type, object], str] = {
    **{(kind, None): f"collections.{kind.__name__}" for kind in (OrderedDict, Counter, defaultdict)},
    **{(defaultdict, each): f"collections.defaultdict({each.__name__})" for each in (int, float, str, list, set, dict)},
}
MAPPINGS: dict[str | None, Callable[[Any], Any]] = {
    name: partial(kind, factory) if kind is defaultdict else kind for (kind, factory), name in _MAPPING_NAMES.items()
}
"""What makes each of the standard library's subclasses of ``dict`` from a plain one, by its mark."""


class Form:
    """Writes the values of one annotation as JSON data, and reads them back."""

    kind: Any = None
    """The class of the values, where they have one."""
    parts: Sequence["Form"] = ()
    needs_pydantic = False

    def dump(self, value: Any) -> Any:
        """Return data from which ``load`` gives this value, or the one that it plainly spells. Otherwise raise."""
        raise NotImplementedError

    def load(self, data: Any) -> Any:
        raise NotImplementedError

    @cached_property
    def within(self) -> list["Form"]:
        """This form and all that it holds. Types can hold themselves, so ask only once they are built."""
        found: list[Form] = [self]
        for each in found:
            found.extend(part for part in dict.fromkeys(each.parts) if part not in found)
        return found

    def holds(self, *kinds: type["Form"]) -> bool:
        return any(isinstance(each, kinds) for each in self.within)

    @cached_property
    def is_recursive(self) -> bool:
        return any(each in part.within for each in self.within for part in each.parts)


def at(place: str, step: Callable[[Any], Any], value: Any) -> Any:
    """Take a step on one part of a value, and name that part in any error."""
    try:
        return step(value)
    except Misfit as error:
        raise Misfit(error.cause, place + error.place) from None
    except MISFITS as error:
        raise Misfit(cause_of(error), place) from None


def cause_of(error: Exception) -> str:
    return "it holds a lone surrogate, which is not valid text" if isinstance(error, UnicodeError) else str(error)


def expected(name: str, value: Any) -> Misfit:
    return Misfit(f"Expected `{name}`, got `{type(value).__name__}`")


def altered(value: Any) -> Misfit:
    return Misfit(f"{one(type(value))} would not arrive as it is; make the annotation and the value match")


def bare(data: Any) -> Any:
    """Drop a mark that the annotation makes needless, as one from a process that knew the task only by name."""
    return data["value"] if mark_of(data) else data


def _mapping_mark(value: Any) -> str | None:
    return _MAPPING_NAMES.get((type(value), value.default_factory if type(value) is defaultdict else None))


class Scalar(Form):
    """A value with no parts, which msgspec writes and reads."""

    def __init__(self, annotation: Any, kind: Any = None) -> None:
        self.kind = kind or annotation
        self.annotation = annotation
        self._decode = msgspec.json.Decoder(annotation, dec_hook=self._read_text).decode

    def dump(self, value: Any) -> Any:
        if type(value) is self.annotation and type(value) in SCALARS:
            return value
        if self.kind is float and isinstance(value, float) and not math.isfinite(value):
            return marked("float", str(value))
        try:
            arrived = self._decode(encode(value))
        except msgspec.ValidationError:
            if isinstance(value, Decimal | UUID | date | time | timedelta) and type(value) is not self.kind:
                raise expected(self.kind.__name__, value) from None  # msgspec would blame the text that it became.
            raise
        if not (same(arrived, value) or self._spells(value, arrived)):
            raise expected(type(arrived).__name__, value) if type(arrived) is not type(value) else altered(value)
        return nearest_json(arrived)

    def load(self, data: Any) -> Any:
        if self.kind is float and mark_of(data) == "float":
            return msgspec.convert(data["value"], self.annotation, strict=False)
        return self._decode(encode(bare(data)))

    def _spells(self, given: Any, arrived: Any) -> bool:
        """Whether a value is a plain spelling of what arrives, as text is of a UUID. Text never spells bytes."""
        if isinstance(arrived, TEXT_TYPES):
            return isinstance(given, str | PurePath)
        is_lossy = isinstance(arrived, float) or (isinstance(given, str) and isinstance(arrived, bytes | bytearray))
        return not is_lossy and same(arrived, msgspec.convert(given, self.annotation))

    @staticmethod
    def _read_text(kind: Any, data: Any) -> Any:
        kind = getattr(kind, "__origin__", kind)
        if not issubclass(kind, TEXT_TYPES):
            raise cannot_store(kind)
        if isinstance(data, str):
            with suppress(ValueError, KeyError, OSError, ZeroDivisionError):  # Their messages quote the text.
                return kind(data)
        raise Misfit(f"not a valid {kind.__name__}")


class Moment(Scalar):
    """A ``datetime`` or a ``time``, with its zone."""

    def dump(self, value: Any) -> Any:
        if type(value) is self.kind and (zone := zone_of(value)):
            return f"{value.isoformat()}[{zone}]"
        return super().dump(value)

    def load(self, data: Any) -> Any:
        data = bare(data)
        return read_zoned(self.kind, data) if isinstance(data, str) and data.endswith("]") else super().load(data)


class Items(Form):
    """A list, a set, a deque or a tuple. A tuple of fixed length has a form for each item.

    An ``annotated`` class such as ``Sequence`` takes several of those. Any but ``kind`` is then marked.
    """

    def __init__(
        self, kind: type, parts: Sequence[Form], *, is_fixed: bool = False, annotated: type | None = None
    ) -> None:
        self.kind, self.parts, self.is_fixed = kind, parts, is_fixed
        others = (each for each in COLLECTIONS if each is not kind and issubclass(each, annotated or kind))
        self._others: dict[str | None, type] = {each.__name__: each for each in others}

    def dump(self, value: Any) -> Any:
        if not isinstance(value, COLLECTIONS):
            raise expected(self.kind.__name__, value)
        data: Any = [at(f"[{index}]", form.dump, each) for index, (form, each) in enumerate(self._paired(value))]
        if (kind := type(value)) in self._others.values():
            data = marked(kind.__name__, data)
        else:
            kind = self.kind
        if kind is deque and getattr(value, "maxlen", None) is not None:
            raise Misfit("a deque's maxlen is not stored; pass list(value) or deque(value)")
        if kind in (set, frozenset) and len(self.load(data)) < len(value):
            raise altered(value)
        return data

    def load(self, data: Any) -> Any:
        kind = self._others.get(mark_of(data), self.kind)
        if not isinstance(data := bare(data), list):
            raise expected("array", data)
        return kind(at(f"[{index}]", form.load, each) for index, (form, each) in enumerate(self._paired(data)))

    def _paired(self, items: Any) -> Iterable[tuple[Form, Any]]:
        if self.is_fixed and len(items) != len(self.parts):
            raise Misfit(f"Expected `array` of length {len(self.parts)}")
        return zip(self.parts if self.is_fixed else repeat(self.parts[0]), items, strict=False)


class Entries(Form):
    """A mapping: an object where its keys are written as text, and otherwise a marked list of pairs."""

    def __init__(self, kind: type, key: Form, each: Form) -> None:
        self.kind, self.parts = kind, (key, each)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise expected(self.kind.__name__, value)
        keys, values = self.parts
        if isinstance(values, Nearest) and (keys is values or keys.kind is str):
            return values.dump(value)
        data, name = self._dump_pairs(value), _mapping_mark(value)
        return marked(name, data) if name and self.kind is dict else data

    def _dump_pairs(self, value: Mapping[Any, Any]) -> Any:
        keys, values = self.parts
        pairs = [[at("[key]", keys.dump, key), at("[...]", values.dump, each)] for key, each in value.items()]
        is_object = all(type(key) is str and key != TYPE_MARK for key, _ in pairs)
        if is_object or (keys.kind is int and all(type(key) is int for key, _ in pairs)):
            if len(data := {str(key): each for key, each in pairs}) < len(pairs):
                raise altered(value)
            return data
        return marked("dict", pairs)

    def load(self, data: Any) -> Any:
        if make := MAPPINGS.get(mark_of(data)):
            return (make if self.kind is dict else self.kind)(self.load(data["value"]))
        if not isinstance(data, dict):
            raise expected("object", data)
        keys, values = self.parts
        pairs, load_key = (data["value"], keys.load) if mark_of(data) == "dict" else (data.items(), self._load_key)
        return self.kind({at("[key]", load_key, key): at("[...]", values.load, each) for key, each in pairs})

    def _load_key(self, text: str) -> Any:
        try:
            return self.parts[0].load(text)
        except MISFITS:
            return self.parts[0].load(msgspec.convert(text, int | float, strict=False))


class Choice(Form):
    """A union. Data is read as the first member that takes it, so a value of a later one may need a mark."""

    def __init__(self, members: Mapping[str, Form]) -> None:
        self._members = members
        self.parts = list(members.values())

    def dump(self, value: Any) -> Any:
        name, data = self._choose(value)
        if mark_of(data) in (None, MADE):
            with suppress(*MISFITS):
                if len(self._filled) == 1 or self._first_to_take(data)[0] == name:
                    return data
        return marked(name, data)

    def load(self, data: Any) -> Any:
        if (name := mark_of(data)) in self._members:
            with suppress(*MISFITS):  # Otherwise the mark is the member's own.
                return self._members[name or ""].load(data["value"])
        return self._first_to_take(data)[1]

    @cached_property
    def _filled(self) -> dict[str, Form]:
        return {name: form for name, form in self._members.items() if form.kind is not type(None)}

    def _choose(self, value: Any) -> tuple[str, Any]:
        if value is not None and len(self._filled) == 1:
            [(name, form)] = self._filled.items()
            return name, form.dump(value)
        spelt, refusal = None, None
        for name, form in sorted(self._members.items(), key=lambda member: member[1].kind is not type(value)):
            try:
                data = form.dump(value)
                if same(form.load(data), value):
                    return name, data
                spelt = spelt or (name, data)
            except MISFITS as error:
                refusal = refusal or (error if form.kind is type(value) else None)
        if spelt is None:
            raise refusal or expected(" | ".join(self._members), value)
        return spelt

    def _first_to_take(self, data: Any) -> tuple[str, Any]:
        for name, form in (self._members if data is None else self._filled).items():
            try:
                return name, form.load(data)
            except MISFITS:
                if data is not None and len(self._filled) == 1:
                    raise
        raise expected(" | ".join(self._members), data)


class Wrapper(Form):
    """Stands for its one part. A ``type`` statement's name has such a form, since it may occur in its own value."""

    def dump(self, value: Any) -> Any:
        return self.parts[0].dump(value)

    def load(self, data: Any) -> Any:
        return self.parts[0].load(data)


class Checked(Wrapper):
    """A value with constraints, which are checked when it is written."""

    def __init__(self, inner: Form, check: Callable[[Any], object], *, needs_pydantic: bool = False) -> None:
        self.kind, self.parts, self.needs_pydantic, self._check = inner.kind, [inner], needs_pydantic, check

    def dump(self, value: Any) -> Any:
        data = super().dump(value)
        self._check(self.load(data))
        return data


class Untyped(Form):
    """A value with no annotation: plain JSON, or under a mark an enum or one of the standard library's types."""

    def __init__(self) -> None:
        scalars = (float, bytes, bytearray, UUID, Decimal, date, timedelta, Path, ZoneInfo, Fraction, complex)
        self._forms: dict[str, Form] = {
            **{kind.__name__: Scalar(kind) for kind in (*scalars, *IP_TYPES)},
            **{kind.__name__: Moment(kind) for kind in (datetime, time)},
            **{kind.__name__: Items(kind, [self]) for kind in COLLECTIONS},
            "dict": Entries(dict, self, self),
        }
        self._names = {form.kind: name for name, form in self._forms.items()} | {type(Path()): "Path"}

    def dump(self, value: Any) -> Any:
        if (kind := type(value)) in SCALARS:
            return value
        if name := self._names.get(UUID if isinstance(value, UUID) else kind):  # asyncpg has a UUID of its own.
            data = self._forms[name].dump(value)
            return data if kind in (float, list, dict) else marked(name, data)
        if isinstance(value, Enum):
            return marked(enums.mark_for(kind), self.dump(value.value))
        if _mapping_mark(value):
            return self._forms["dict"].dump(value)
        return self._dump_other(value)

    def _dump_other(self, value: Any) -> Any:
        plain = next((each.__name__ for each in (str, int, float, list, dict) if isinstance(value, each)), None)
        remedy = f"; convert it with {plain}()" if plain else ""
        raise Misfit(f"{one(type(value))} cannot be stored where no annotation names its type{remedy}")

    def load(self, data: Any) -> Any:
        if not (name := mark_of(data)):
            return self._forms[type(data).__name__].load(data) if isinstance(data, list | dict) else data
        if name in self._forms:
            return self._forms[name].load(data)
        if name in MAPPINGS:
            return self._forms["dict"].load(data)
        value = self.load(data["value"])
        return self._member(name, value) if name.startswith(enums.PREFIX) else value

    def _member(self, mark: str, value: Any) -> Any:
        kind = enums.find(mark)
        try:
            return kind(value)
        except ValueError:  # Its message quotes the value.
            raise Misfit(f"not a valid {kind.__name__}") from None


class Recorded(Untyped):
    """The untyped part of a job's record. Any process may read that, even one that lacks an enum's class."""

    def _member(self, mark: str, value: Any) -> Any:
        with suppress(Misfit):
            return super()._member(mark, value)
        return value


class Nearest(Untyped):
    """The untyped part of a result, which is kept as its nearest JSON."""

    def dump(self, value: Any) -> Any:
        return _UNTYPED.dump(nearest_data(value))


_UNTYPED = Untyped()
