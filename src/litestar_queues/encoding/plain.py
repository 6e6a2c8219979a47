"""Plain JSON, and the marks that say what JSON alone cannot: a value's type, and a time's zone."""

import ipaddress
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, time, timezone
from fractions import Fraction
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

TYPE_MARK = "__as__"
"""``{"__as__": "UUID", "value": ...}`` stands where the annotation does not tell the type."""
UNSET_MARK = "__unset__"
"""Lists the fields of a pydantic model that hold a default which nobody set."""
FIELDS_MARK = "__fields__"
"""Holds the fields of a pydantic model that its own JSON would alter."""
MADE = "object"
"""The type of an object whose stored fields hold, whatever its class sets when it is made again: see ``ambient``."""

IP_TYPES = (
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
    *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
)
TEXT_TYPES = (PurePath, ZoneInfo, Fraction, complex, *IP_TYPES)
"""Types for which ``kind(str(value))`` gives the value back."""
_SECOND_TIME = "fold"
NAMED_OFFSET = "name="
"""Starts the name of a fixed offset, such as the ``CET`` that ``astimezone()`` gives."""


class Misfit(ValueError):
    """A value and its annotation do not go together. The message quotes no value."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(f"{cause} - at `${place}`" if place else cause)
        self.cause = cause
        self.place = place


def one(kind: type) -> str:
    """Return a type's name with its article."""
    return f"{'an' if kind.__name__[0] in 'aeioAEIO' else 'a'} {kind.__name__}"


def knows_pydantic(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__get_pydantic_core_schema__") and "pydantic" in sys.modules


def _is_model(kind: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and knows_pydantic(kind) and pydantic.BaseModel in getattr(kind, "__mro__", ())


is_model: Callable[[Any], bool] = lru_cache(maxsize=1024)(_is_model)


def subclasses(kind: type) -> Iterator[type]:
    for each in list[type](kind.__subclasses__()):
        yield each
        yield from subclasses(each)


def _nearest_part(value: Any) -> Any:
    if isinstance(value, TEXT_TYPES):
        return str(value)
    if isinstance(value, Mapping | deque):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if knows_pydantic(type(value)):
        try:
            return sys.modules["pydantic_core"].to_jsonable_python(value, by_alias=True)
        except ValueError:
            raise Misfit(f"{one(type(value))} has no JSON form") from None
    raise cannot_store(type(value))


def cannot_store(kind: type) -> Misfit:
    if hasattr(kind, "__fields_set__") and not knows_pydantic(kind):
        return Misfit("a model of pydantic 1 cannot be stored; upgrade to pydantic 2, or use plain data")
    return Misfit(f"{one(kind)} cannot be stored; pass plain data or an id")


encoder = msgspec.json.Encoder(enc_hook=_nearest_part)
encode = encoder.encode


def _stored_part(value: Any) -> Any:
    if is_model(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True, warnings=False))
    return _nearest_part(value)


encode_as_stored = msgspec.json.Encoder(enc_hook=_stored_part).encode
"""Writes what is stored of a value that needs no marks."""


def nearest_json(value: Any) -> Any:
    """Return a value as plain JSON data, with no marks."""
    return msgspec.json.decode(encode(value))


def nearest_data(value: Any) -> Any:
    """Do as ``nearest_json`` does, but keep NaN, the infinities, and keys that would collide or have no text."""
    return _nearest(msgspec.to_builtins(value, enc_hook=_nearest_part))


def _nearest(data: Any) -> Any:
    if isinstance(data, dict):
        try:
            keys = nearest_json(dict.fromkeys(data))
        except (TypeError, Misfit):  # A key such as a tuple has no text.
            keys = ()
        return dict(zip(keys if len(keys) == len(data) else data, map(_nearest, data.values()), strict=True))
    if isinstance(data, list | tuple):
        return list(map(_nearest, data))
    return data if data is None or type(data) in (str, int, bool, float) else nearest_json(data)


def marked(name: str, data: Any) -> dict[str, Any]:
    return {TYPE_MARK: name, "value": data}


def mark_of(data: Any) -> str | None:
    is_marked = type(data) is dict and len(data) == 2 and "value" in data and type(data.get(TYPE_MARK)) is str
    return data[TYPE_MARK] if is_marked else None


def unmarked(data: Any) -> Any:
    """Return stored data without its marks, for showing."""
    if isinstance(data, list):
        return list(map(unmarked, data))
    if not isinstance(data, dict):
        return data
    if mark_of(data) == "dict":
        pairs = ((unmarked(key), unmarked(each)) for key, each in data["value"])
        return {key if isinstance(key, str) else encode(key).decode(): each for key, each in pairs}
    if mark_of(data) or FIELDS_MARK in data:
        return unmarked(data.get(FIELDS_MARK, data.get("value")))
    return {key: unmarked(each) for key, each in data.items() if key != UNSET_MARK}


def zone_of(moment: datetime | time) -> str | None:
    """Return what an offset does not say of a time: its zone, or that a naive one is in an hour's second round."""
    zone = moment.tzinfo
    if zone is None:
        return _SECOND_TIME if moment.fold else None
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    if type(zone) is timezone and (name := zone.tzname(None)) != timezone(zone.utcoffset(None)).tzname(None):
        return NAMED_OFFSET + name
    # pytz binds each time to one offset, and arithmetic keeps that.
    if zone.utcoffset(None) is not None or hasattr(zone, "localize"):
        return None
    raise Misfit(f"a zone of type {type(zone).__name__} has no name to store; use ZoneInfo('Area/City')")


def read_zoned(kind: type[datetime] | type[time], text: str) -> datetime | time:
    """Read ``2030-01-31T09:00:00+01:00[Europe/Berlin]``, the form of RFC 9557."""
    written, _, name = text.removesuffix("]").partition("[")
    try:
        moment = kind.fromisoformat(written)
        if name == _SECOND_TIME:
            return moment.replace(fold=1)
        if name.startswith(NAMED_OFFSET) and (offset := moment.utcoffset()) is not None:
            return moment.replace(tzinfo=timezone(offset, name.removeprefix(NAMED_OFFSET)))
        zone = ZoneInfo(name)
    except (ValueError, KeyError, OSError):
        raise Misfit(f"Expected a `{kind.__name__}` in a zone that this machine knows") from None
    if isinstance(moment, time) or moment.tzinfo is None:
        return moment.replace(tzinfo=zone)
    # The offset tells the two rounds of a repeated hour apart. If the zone's rules have changed, the instant holds.
    rounds = (moment.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    return next((each for each in rounds if each.utcoffset() == moment.utcoffset()), None) or moment.astimezone(zone)
