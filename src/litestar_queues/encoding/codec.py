"""Values as JSON and back, with the promise that a task sees what a direct call would.

msgspec carries a value by itself wherever its types, or else a trial trip, show that it can. Anything else goes through
the annotation's form, which is slower, and adds marks to the JSON only where they are needed.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, Self, get_args

import msgspec

from litestar_queues.encoding.annotations import Forms
from litestar_queues.encoding.attributes import check_attributes_kept
from litestar_queues.encoding.classes import ClassForm, Record
from litestar_queues.encoding.forms import MISFITS, Entries, Form, Moment, Nearest, Recorded, Scalar, Untyped, cause_of
from litestar_queues.encoding.models import Adapted, AdaptedMoment, Model
from litestar_queues.encoding.plain import (
    NAMED_OFFSET,
    TYPE_MARK,
    Misfit,
    encode,
    encoder,
    mark_of,
    marked,
    nearest_data,
)
from litestar_queues.encoding.sameness import SCALARS
from litestar_queues.encoding.shortcuts import Shortcut
from litestar_queues.encoding.surplus import check_nothing_dropped
from litestar_queues.errors import PayloadError

MAX_PAYLOAD_BYTES = 16 * 1024 * 1024
MAX_NESTING = 100
_DETOURS = (*MISFITS, AttributeError, RecursionError)
_COMMON = (Any, object, None, float, *SCALARS)
_MARK_IN_BYTES = TYPE_MARK.encode()
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'[{]}"'))
_QUOTED_VALUE = re.compile(r"""(?<=value) (['"].*['"]|-?[0-9]+)""")
_ZONED_TIME = re.compile(rf':[0-9.]+\[([\w/+-]+\]"|{NAMED_OFFSET})')
_UNKEPT = "unkept result"
_UNKEPT_START = f'{{"{TYPE_MARK}":"{_UNKEPT}"'


class Codec:
    """Carries the values of one annotation. ``label`` names them in errors, which never quote a value."""

    _untyped = Untyped()

    def __init__(self, annotation: Any, label: str) -> None:
        annotation = Any if annotation is object else annotation
        self._label = label
        forms = Forms(self._untyped)
        try:
            self._form = form = forms.of(annotation)
        except TypeError as error:
            raise PayloadError(f"{label} has a type that cannot be stored: {error}") from None
        self.read: Callable[[Any], Any] = self._load
        """The quick part of ``decode``, for JSON without ``TYPE_MARK``. It raises any of ``MISFITS``."""
        self.decoder: msgspec.json.Decoder[Any] | None = None
        """What ``read`` uses, where msgspec reads the values by itself."""
        self._shortcut: Shortcut | None = None
        needs_constructor = any(isinstance(each, Record) and each.needs_constructor for each in form.within)
        # msgspec takes no union whose members look alike in JSON, and no type whose values are of another class.
        # Nor does it know the names in `signature_namespace`.
        with suppress(TypeError, NameError):
            if not (needs_constructor or isinstance(form, Model) or form.holds(Adapted, AdaptedMoment)):
                form_of = cache(forms.of)
                self.decoder = msgspec.json.Decoder(annotation, dec_hook=lambda kind, data: form_of(kind).load(data))
                self.read = self.decoder.decode
                if not any(each.needs_pydantic for each in form.within):
                    self._shortcut = Shortcut(form)
        if isinstance(form, Model):
            self.read = form.read
        self.has_fields = form.holds(ClassForm)
        self._has_times, self._is_untyped = form.holds(Moment), form.holds(Untyped)
        self._surely_within_limits = 2 * MAX_NESTING if self._is_untyped or form.is_recursive else MAX_PAYLOAD_BYTES
        plain = type(None) if annotation is None else annotation
        self.exact_types = SCALARS if plain is Any else frozenset(each for each in SCALARS if each is plain)
        """Values of these types need no look at all."""

    @classmethod
    def of(cls, annotation: Any, label: str) -> Self:
        """Codecs of common annotations differ only in their labels. Copies make a task 30% quicker to declare."""
        if not any(annotation is each for each in _COMMON):
            return cls(annotation, label)
        codec = copy(cls._common(annotation))
        codec._label = label
        return codec

    @classmethod
    @cache
    def _common(cls, annotation: Any) -> Self:
        return cls(annotation, "")

    @property
    def is_plain(self) -> Callable[[Any], bool]:
        """Whether a value can be written as it is. Whatever this or the writing raises, ``check`` words."""
        if self._shortcut and not self._shortcut.needs_trial:
            return self._shortcut.is_open
        return lambda value: type(value) in self.exact_types

    def can_read(self, other: "Codec") -> bool:
        """Whether what another annotation wrote arrives whole. JSON alone does not say that some text is a UUID."""
        return not self._is_untyped or all(map(_is_told_by_json, other._form.within))

    def check(self, value: Any) -> Any:
        """Return what to write for a value, or raise if it would not arrive as it was given."""
        if type(value) in self.exact_types:
            return value
        try:
            if (shortcut := self._shortcut) and (
                shortcut.is_open(value) or (shortcut := self._shortcut_with_attributes).is_open(value)
            ):
                encoded = encode(value)
                if len(encoded) > self._surely_within_limits:
                    _check_limits(encoded, self._label)
                if not shortcut.needs_trial or self._passes_trial(shortcut, encoded, value):
                    return msgspec.Raw(encoded)
        except PayloadError:
            raise
        except Exception:  # A trial runs the class's own code.
            pass  # The form carries the value, or says where it does not fit.
        return self._dump(value)

    def check_many(self, values: list[Any]) -> list[Any]:
        """Do as ``check`` does for each, but leave the limit on size to ``to_texts``."""
        if set(map(type, values)) <= self.exact_types:
            return values
        with suppress(*_DETOURS):
            if self._shortcut and not self._shortcut.needs_trial and self._shortcut.are_open(values):
                return values
        return list(map(self.check, values))

    @cached_property
    def _shortcut_with_attributes(self) -> Shortcut:
        """For objects whose ``__post_init__`` sets attributes. Their form would take four times as long."""
        return Shortcut(self._form, takes_attributes=True)

    def _passes_trial(self, shortcut: Shortcut, encoded: bytes, value: Any) -> bool:
        if self._is_untyped and encoded.find(_MARK_IN_BYTES) >= 0:
            return False
        arrived = self.read(encoded)
        if shortcut.takes_attributes:
            check_attributes_kept(arrived, value)
        return bool(shortcut.is_equal(arrived, value))

    def _dump(self, value: Any) -> msgspec.Raw:
        try:
            encoded = encode(self._form.dump(value))
        except RecursionError:
            raise _too_deep(self._label) from None
        except MISFITS as error:
            raise _unfit(self._label, error) from None
        _check_limits(encoded, self._label)
        checked = msgspec.Raw(encoded)
        if not isinstance(self._form, Model):  # That form has just read its own data back.
            self._check(check_attributes_kept, self.decode(checked), value)
        return checked

    def encode(self, value: Any) -> str:
        return to_text(self.check(value), self._label)

    def decode(self, encoded: str | msgspec.Raw) -> Any:
        text = encoded if isinstance(encoded, str) else bytes(encoded).decode()
        # msgspec reads neither marks nor a time with its zone.
        has_marks = TYPE_MARK in text or (self._has_times and _ZONED_TIME.search(text))
        try:
            return self._load(text) if has_marks else self.read(text)
        except MISFITS as error:
            raise _unfit(self._label, error) from None

    def decode_whole(self, encoded: str | msgspec.Raw) -> Any:
        """Do as ``decode`` does, but raise if that drops a field which the class does not have."""
        value = self.decode(encoded)
        self.check_whole(msgspec.json.decode(encoded), value)
        return value

    def check_whole(self, data: Any, value: Any) -> None:
        self._check(check_nothing_dropped, data, value)

    def _check(self, compare: Callable[[Any, Any], None], one: Any, other: Any) -> None:
        try:
            if self.has_fields:
                compare(one, other)
        except Misfit as error:
            raise _unfit(self._label, error) from None

    def _load(self, encoded: str | msgspec.Raw) -> Any:
        return self._form.load(msgspec.json.decode(encoded))


class RecordCodec(Codec):
    """Carries what any process may read from a job's record."""

    _untyped = Recorded()


class _Spelt(Untyped):
    def _dump_other(self, value: Any) -> Any:
        form = Forms(Codec._untyped).of(type(value))
        data = form.dump(value)
        check_attributes_kept(form.load(data), value)
        return data


class SignalCodec(Codec):
    """Writes a value whose annotation only its receiver knows. Each of the app's objects is written as its class is."""

    _untyped = _Spelt()


class ResultCodec(Codec):
    """Carries what a task returns. The work is done by then, so no result is refused."""

    _untyped = Nearest()

    def keep(self, value: Any) -> tuple[str, str | None]:
        """Return the text to store, and the reason if that is only a note that the result could not be kept."""
        try:
            return self.encode(value), None
        except PayloadError as error:
            reason = str(error)
        except Exception as error:  # Encoding runs the value's own code, such as its `==` and its serializers.
            reason = f"{self._label} raised {type(error).__name__} while it was stored."
        # A wrong annotation does not lose a result. But one of the app's own objects is never kept in an altered form.
        with suppress(Exception):
            plain = nearest_data(value)
            if plain == value or not self._form.holds(ClassForm, Adapted):
                return UNTYPED.encode(plain), None
        return encode(marked(_UNKEPT, reason.encode(errors="replace").decode())).decode(), reason


def _is_told_by_json(form: Form) -> bool:
    if isinstance(form, Entries):
        return form.kind is dict and form.parts[0].kind in (str, None)
    if isinstance(form, Scalar) and form.kind is object:  # A `Literal`.
        return SCALARS.issuperset(map(type, get_args(form.annotation)))
    return form.kind in (*SCALARS, float, list, None)


def why_unkept(stored: str) -> str | None:
    """Return the reason, if what is stored in place of a result is the note that it could not be kept."""
    if stored.startswith(_UNKEPT_START):
        with suppress(msgspec.DecodeError):
            if mark_of(note := msgspec.json.decode(stored)):
                return str(note["value"])
    return None


def to_text(checked: Any, label: str) -> str:
    try:
        encoded = encode(checked)
    except ValueError as error:
        raise _unfit(label, error) from None
    _check_size(encoded, label)
    return encoded.decode()


def to_texts(checked: Iterable[Any], label: str) -> list[str]:
    """Do as ``to_text`` does for each, in one call of the encoder."""
    try:
        lines = encoder.encode_lines(checked)
    except ValueError as error:
        raise _unfit(label, error) from None
    if len(lines) > MAX_PAYLOAD_BYTES:
        _check_size(max(lines.splitlines(), key=len), label)
    return lines.decode().split("\n")[:-1]


def encode_metadata(metadata: object) -> str:
    return METADATA.encode(dict(metadata) if isinstance(metadata, Mapping) else metadata)


def merge_metadata(earlier: str, later: str) -> str:
    return METADATA.encode(METADATA.decode(earlier) | METADATA.decode(later))


def _unfit(label: str, error: Exception) -> PayloadError:
    return PayloadError(f"{label} does not fit: {_QUOTED_VALUE.sub('', cause_of(error))}.")


def _too_deep(label: str) -> PayloadError:
    return PayloadError(f"{label} is nested more than {MAX_NESTING} levels deep, or contains itself. Flatten it.")


def _check_size(encoded: bytes, label: str) -> None:
    if len(encoded) > MAX_PAYLOAD_BYTES:
        raise PayloadError(
            f"{label} takes {len(encoded):,} bytes as JSON, and the limit is {MAX_PAYLOAD_BYTES:,}. "
            "Store the data elsewhere and pass its id."
        )


def _check_limits(encoded: bytes, label: str) -> None:
    _check_size(encoded, label)
    if encoded.count(b"[") + encoded.count(b"{") <= MAX_NESTING:
        return
    marks = encoded.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_MARKS)
    outside_strings = b"".join(marks.split(b'"')[::2])
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, outside_strings)), default=0) > MAX_NESTING:
        raise _too_deep(label)


UNTYPED = Codec(Any, "A value")
METADATA = RecordCodec(dict[str, Any], "metadata")
