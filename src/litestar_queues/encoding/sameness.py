"""Whether what arrives behaves as what was given. ``==`` is not enough: it overlooks zones and unset fields."""

import dataclasses
from collections import deque
from collections.abc import Callable
from datetime import datetime, time
from functools import lru_cache
from typing import Any

import msgspec

from litestar_queues.encoding.plain import is_model, nearest_json, zone_of

SCALARS = frozenset({str, int, bool, type(None)})


def same(arrived: Any, given: Any) -> bool:
    if type(given) in SCALARS:
        return bool(arrived == given)
    if isinstance(given, float):
        return bool(arrived == given or (arrived != arrived and given != given))
    if isinstance(given, datetime | time):
        is_alike = isinstance(arrived, datetime | time) and arrived.isoformat() == given.isoformat()
        return is_alike and zone_of(arrived) == zone_of(given)
    for kind in (list, tuple, deque):
        if isinstance(given, kind):
            is_alike = isinstance(arrived, kind) and _bound(arrived) == _bound(given)
            return is_alike and len(arrived) == len(given) and all(map(same, arrived, given))
    if isinstance(given, dict):
        is_alike = isinstance(arrived, dict) and _same_members(arrived, given)
        return is_alike and all(same(arrived[key], each) for key, each in given.items())
    if isinstance(given, set | frozenset):
        return isinstance(arrived, set | frozenset) and _same_members(arrived, given)
    if type(arrived) is not type(given):
        return bool(arrived == given)
    if is_model(type(given)) and arrived.model_fields_set != given.model_fields_set:
        return False
    theirs = fields_of(arrived)
    if not all(name in theirs and same(theirs[name], each) for name, each in fields_of(given).items()):
        return False
    # Some classes compare by identity, and some keep more than their fields. `attributes.py` looks at the rest.
    if isinstance(given, msgspec.Struct) or is_model(type(given)) or declared(type(given)) or arrived == given:
        return True
    return (state := given.__getstate__()) is not None and same(arrived.__getstate__(), state)


def same_as_json(arrived: Any, given: Any) -> bool:
    """Whether two objects' fields are alike but for what JSON does not tell apart, as a tuple and a list."""
    theirs = fields_of(arrived)
    return all(
        same(theirs.get(name), each) or nearest_json(theirs.get(name)) == nearest_json(each)
        for name, each in fields_of(given).items()
    )


def fields_of(value: Any) -> dict[str, Any]:
    """Return the fields of a Struct, a model, a dataclass or an attrs class. Anything else has none."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if is_model(kind := type(value)):
        return {name: each for name, each in value if name in kind.model_fields} | (value.model_extra or {})
    return {each.name: getattr(value, each.name) for each in declared(kind) if hasattr(value, each.name)}


def _declared(kind: Any) -> Any:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else getattr(kind, "__attrs_attrs__", ())


declared: Callable[[Any], Any] = lru_cache(maxsize=1024)(_declared)
"""Returns the fields of a dataclass or an attrs class."""


def _bound(items: object) -> int | None:
    return getattr(items, "maxlen", None)


def _same_members(arrived: Any, given: Any) -> bool:
    members = {each: each for each in arrived}
    return len(members) == len(given) and all(each in members and same(members[each], each) for each in given)
