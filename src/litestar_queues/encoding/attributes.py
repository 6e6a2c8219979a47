"""Attributes that are not fields. They are not stored, so an object keeps only those that reading it sets again."""

import asyncio
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from litestar_queues.encoding.ambient import is_ambient
from litestar_queues.encoding.plain import Misfit, is_model
from litestar_queues.encoding.sameness import SCALARS, declared, fields_of, same

_MISSING = object()
_BY_IDENTITY: object = object.__eq__
CACHED_HASH = "_attrs_cached_hash"
"""Where ``cache_hash=True`` keeps it. attrs has a public way to tell such a class only from 25.4."""
_OF_LIBRARIES = ("__orig_class__", "__pydantic_private__", CACHED_HASH)
_SIGNS_OF_FIELDS = ("__struct_fields__", "__dataclass_fields__", "__attrs_attrs__", "_fields")


class Layout(NamedTuple):
    """Where the objects of a class keep their state."""

    has_fields: bool
    slots: dict[str, Any]
    """The descriptor of each slot, which reads it without running the class's own code."""
    fields: frozenset[str]
    cached: frozenset[str]
    """What ``cached_property`` and its like work out when it is first read."""


def _layout_of(kind: Any) -> Layout:
    fields = {*_OF_LIBRARIES, *(kind.model_fields if is_model(kind) else [each.name for each in declared(kind)])}
    fields.update(getattr(kind, "__struct_fields__", ()))
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    cached = {name for name, each in members.items() if inspect.ismethoddescriptor(each)}
    slots = {
        name: each
        for name, each in members.items()
        if inspect.ismemberdescriptor(each) and "__slots__" in vars(each.__objclass__) and not name.startswith("__")
    }
    # attrs turns a `cached_property` into a slot.
    cached.update(name for name, each in slots.items() if "__attrs_attrs__" in vars(each.__objclass__))
    has_fields = is_model(kind) or any(hasattr(kind, each) for each in _SIGNS_OF_FIELDS)
    return Layout(has_fields, slots, frozenset(fields), frozenset(cached - fields))


layout_of: Callable[[Any], Layout] = lru_cache(maxsize=1024)(_layout_of)


def state_of(value: Any) -> dict[str, Any]:
    """Return all that an object holds in its ``__dict__``, its slots and pydantic's private attributes."""
    kind = type(value)
    state = dict(vars(value)) if kind.__dictoffset__ else {}
    for name, slot in layout_of(kind).slots.items():
        with suppress(AttributeError):
            state[name] = slot.__get__(value)
    return state | (value.__pydantic_private__ or {}) if is_model(kind) else state


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object with fields holds besides them."""
    layout = layout_of(type(value))
    return _state_without(value, layout.fields) if layout.has_fields else {}


def _state_without(value: Any, names: frozenset[str]) -> dict[str, Any]:
    return {name: each for name, each in state_of(value).items() if name not in names}


def check_attributes_kept(arrived: Any, given: Any, place: str = "") -> None:
    """Raise if an object within a value has an attribute that it lacks on arrival, or that then has another value.

    This takes a whole value, since one object's ``__post_init__`` may set the attributes of those that it holds.
    """
    for name, each in attributes_of(given).items() if type(arrived) is type(given) else ():
        if fault := _why_lost(arrived, name, each):
            cause = f"the attribute `{type(given).__name__}.{name}` is not a field, and {fault}"
            raise Misfit(f"{cause}; declare it as a field, make it a property, or delete it", place)
    for step, theirs, each in _paired(arrived, given):
        check_attributes_kept(theirs, each, place + step)


def _why_lost(arrived: Any, name: str, given: Any) -> str | None:
    theirs, is_cached = state_of(arrived).get(name, _MISSING), name in layout_of(type(arrived)).cached
    if is_ambient(type(arrived), name if is_cached else None):
        return "its class reads the clock or the context, which the worker will find changed"
    if is_cached:
        with suppress(Exception):  # Only working it out again tells a cached value from one that was assigned.
            theirs = getattr(arrived, name)
    if theirs is not given and _is_opaque(given):
        return "does not show its state"
    return None if _is_made_again(theirs, given, {}) else "would not arrive as it is"


def _is_opaque(value: Any) -> bool:
    """Whether a used one looks like a new one, as a hash does. A new lock serves as well as any."""
    kind: Any = type(value)
    shows_state = kind.__eq__ is not _BY_IDENTITY or kind.__dictoffset__ or layout_of(kind).slots or _hidden(value)
    return not (shows_state or callable(value) or hasattr(value, "acquire"))


def _is_made_again(arrived: Any, given: Any, seen: dict[tuple[int, int], object]) -> bool:
    """``seen`` ends the walk round a cycle. It holds each pair, so that their ids are not used again."""
    kind: Any = type(given)
    if type(arrived) is not kind:
        return False
    if kind in SCALARS or isinstance(given, Enum):
        return bool(arrived == given)
    if arrived is given or (pair := (id(arrived), id(given))) in seen:
        return True
    if inspect.isroutine(given) or isinstance(given, type):
        return bool(
            getattr(arrived, "__code__", arrived.__qualname__) == getattr(given, "__code__", given.__qualname__)
        )
    if isinstance(given, asyncio.Lock):
        return True  # A new one is all that another process can have. So it is with an object that shows no state.
    seen[pair] = arrived, given
    try:
        if isinstance(given, list | tuple | deque):
            arrived, given = _parts(arrived), _parts(given)
        elif kind.__eq__ is _BY_IDENTITY or layout_of(kind).has_fields:
            cached = layout_of(kind).cached
            arrived, given = (
                fields_of(each) | _state_without(each, cached) | _hidden(each) for each in (arrived, given)
            )
        elif not isinstance(given, dict):
            return callable(given) or same(arrived, given)
        return arrived.keys() == given.keys() and all(_is_made_again(arrived[key], given[key], seen) for key in given)
    except Exception:  # Some values have no answer to `==`, such as an array.
        return True


def _hidden(value: Any) -> dict[str, Any]:
    """Return the state that a built-in object shows only to ``copy``, as a ``partial`` and a ``StringIO`` do."""
    kind: Any = type(value)
    has_state = (kind.__reduce__, kind.__getstate__) != (object.__reduce__, object.__getstate__)
    if has_state and kind.__module__ in sys.stdlib_module_names:
        with suppress(TypeError):  # A socket or a file has none to show.
            return {"": value.__reduce_ex__(2)[1:3]}
    return {}


def _paired(arrived: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the step to each part of a value, the part as it arrived, and as it was given."""
    theirs, fields = _parts(arrived), fields_of(given)
    # A plain spelling may have other keys than what arrives, but it has the same order.
    for (key, each), at_its_place in zip((fields or _parts(given)).items(), theirs.values(), strict=False):
        if type(each) not in SCALARS:
            step = f".{key}" if fields else f"[{key}]" if isinstance(given, list | tuple | deque) else "[...]"
            yield step, theirs.get(key, at_its_place), each
    if isinstance(given, Mapping):
        yield from (("[key]", *keys) for keys in zip(theirs, given, strict=False) if type(keys[1]) not in SCALARS)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return {each: each for each in value}
    return value if isinstance(value, Mapping) else fields_of(value)
