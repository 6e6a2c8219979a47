"""Values as JSON and back, with the promise that what arrives equals what was given."""

import re
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cache, partial
from itertools import accumulate
from typing import Any

import msgspec

from litestar_queues.errors import PayloadError

MAX_PAYLOAD_BYTES = 16 * 1024 * 1024
MAX_NESTING = 100
_SECRET_NAME = re.compile(
    r"passw|passphrase|pwd|secret|token|credential|authorization|cookie|(api|access|private|signing)[-_ ]?key|dsn",
    re.IGNORECASE,
)
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'[{]}"'))
_QUOTED_VALUE = re.compile(r"""(?<=value) (['"].*['"]|-?[0-9]+)""")
_ALWAYS_EXACT = frozenset({str, int, bool, type(None)})


def _is_pydantic(kind: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    is_model = pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
    if is_model and not hasattr(kind, "model_dump"):
        raise TypeError("a model of pydantic 1 cannot be stored; upgrade to pydantic 2, or use plain data")
    return is_model


@cache
def _by_either_name() -> dict[str, bool]:
    """Before 2.11, pydantic reads a field only under the names that its model allows."""
    version = tuple(map(int, sys.modules["pydantic"].VERSION.split(".")[:2]))
    return {"by_alias": True, "by_name": True} if version >= (2, 11) else {}


def _encode_model(value: Any) -> Any:
    if not _is_pydantic(type(value)):
        raise TypeError(f"a {type(value).__name__} cannot be stored; pass plain data or an id")
    return value.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)


def _decode_model(kind: Any, value: Any) -> Any:
    if not _is_pydantic(kind):
        raise TypeError(f"a {getattr(kind, '__name__', kind)} cannot be stored; take plain data or an id")
    if isinstance(value, kind):
        return value
    try:
        return kind.model_validate_json(encode(value), **_by_either_name())
    except sys.modules["pydantic"].ValidationError as error:
        # pydantic's own message quotes the input, which may be a secret.
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError(f"not a valid {kind.__name__} ({'; '.join(faults)})") from None


_encoder = msgspec.json.Encoder(enc_hook=_encode_model)
encode = _encoder.encode
_to_plain = partial(msgspec.to_builtins, builtin_types=(bytes, bytearray), str_keys=True, enc_hook=_encode_model)


class Codec:
    """Carries the values of one annotation. ``label`` names them in errors, which never quote a value."""

    def __init__(self, annotation: Any, label: str) -> None:
        self._annotation = annotation = Any if annotation is object else annotation
        self._label = label
        try:
            self._decoder = msgspec.json.Decoder(annotation, dec_hook=_decode_model)
        except (TypeError, NameError) as error:
            raise PayloadError(f"{label} has a type that cannot be stored: {error}") from None
        plain = type(None) if annotation is None else annotation
        self.exact_types = _ALWAYS_EXACT if plain is Any else frozenset(each for each in _ALWAYS_EXACT if each is plain)
        """Values of these types need no trial trip."""

    def check(self, value: Any) -> Any:
        """Return the value as it will arrive, or raise if that would not be what was given."""
        if type(value) in self.exact_types:
            return value
        try:
            encoded = encode(value)
            _check_size(encoded, self._label)
            _check_nesting(encoded, self._label)
            arrived = self._decoder.decode(encoded)
            if _same(arrived, value) or self._spells(value, arrived):
                return arrived
        except PayloadError:
            raise
        except RecursionError:
            raise _too_deep(self._label) from None
        except (msgspec.MsgspecError, TypeError, ValueError, OverflowError) as error:
            raise _unfit(self._label, error) from None
        raise PayloadError(
            f"{self._label} would not arrive as the {type(value).__name__} that it is. Make the annotation and the "
            "value match exactly, or use plain JSON values. NaN, infinity and pydantic's secrets cannot be stored."
        )

    def _spells(self, given: Any, arrived: Any) -> bool:
        """Whether a value is a plain spelling of what arrives, as a dict is of a Struct, with nothing left over."""
        converted = msgspec.convert(given, self._annotation, dec_hook=_decode_model)
        return _same(arrived, converted) and not _loses(_to_plain(given), _to_plain(arrived))

    def encode(self, value: Any) -> str:
        return to_text(self.check(value), self._label)

    def decode(self, encoded: str | msgspec.Raw) -> Any:
        try:
            return self._decoder.decode(encoded)
        except msgspec.DecodeError as error:
            raise _unfit(self._label, error) from None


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
        lines = _encoder.encode_lines(checked).splitlines()
    except ValueError as error:
        raise _unfit(label, error) from None
    _check_size(max(lines, key=len), label)
    return list(map(bytes.decode, lines))


def encode_metadata(metadata: object) -> str:
    return _METADATA.encode(dict(metadata) if isinstance(metadata, Mapping) else metadata)


def masked(value: Any) -> Any:
    """Return plain data with the values under secret-looking names hidden."""
    if isinstance(value, dict):
        return {name: "***" if _SECRET_NAME.search(str(name)) else masked(each) for name, each in value.items()}
    return [masked(each) for each in value] if isinstance(value, list | tuple) else value


def _same(arrived: Any, given: Any) -> bool:
    if arrived == given:
        return True
    if type(arrived) is not type(given):
        return False
    # `==` is not enough: some classes compare by identity, and a time in a repeated hour equals none in another zone.
    if isinstance(given, datetime):
        return bool(arrived.isoformat() == given.isoformat())
    if isinstance(given, list | tuple):
        return len(arrived) == len(given) and all(map(_same, arrived, given))
    if isinstance(given, dict):
        return arrived.keys() == given.keys() and all(_same(arrived[key], each) for key, each in given.items())
    state = _state_of(given)
    return state is not None and _same(_state_of(arrived), state)


def _state_of(value: Any) -> Any:
    return msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value.__getstate__()


def _loses(given: Any, arrived: Any) -> bool:
    """Whether conversion dropped a key or an item, rounded an integer, or read text as base64."""
    if isinstance(given, dict) and isinstance(arrived, dict):
        return any(key not in arrived or _loses(each, arrived[key]) for key, each in given.items())
    if isinstance(given, list | tuple) and isinstance(arrived, list | tuple):
        return len(arrived) < len(given) or any(map(_loses, given, arrived))
    if isinstance(given, int) and isinstance(arrived, float):
        return float(given) != given
    return isinstance(given, str) and isinstance(arrived, bytes | bytearray)


def _unfit(label: str, error: Exception) -> PayloadError:
    cause = "it holds a lone surrogate, which is not valid text" if isinstance(error, UnicodeError) else error
    return PayloadError(f"{label} does not fit: {_QUOTED_VALUE.sub('', str(cause))}.")


def _too_deep(label: str) -> PayloadError:
    return PayloadError(f"{label} is nested more than {MAX_NESTING} levels deep, or contains itself. Flatten it.")


def _check_size(encoded: bytes, label: str) -> None:
    if len(encoded) > MAX_PAYLOAD_BYTES:
        raise PayloadError(
            f"{label} takes {len(encoded):,} bytes as JSON, and the limit is {MAX_PAYLOAD_BYTES:,}. "
            "Store the data elsewhere and pass its id."
        )


def _check_nesting(encoded: bytes, label: str) -> None:
    if len(encoded) <= 2 * MAX_NESTING or encoded.count(b"[") + encoded.count(b"{") <= MAX_NESTING:
        return
    marks = encoded.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_MARKS)
    outside_strings = b"".join(marks.split(b'"')[::2])
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, outside_strings)), default=0) > MAX_NESTING:
        raise _too_deep(label)


_METADATA = Codec(dict[str, Any], "metadata")
