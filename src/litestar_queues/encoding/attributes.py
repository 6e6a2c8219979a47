"""Attributes that are not fields. Plain values are stored beside the fields, and the worker makes its own resources.

That ``__post_init__`` sets an attribute again proves nothing of its value, which may come from the clock.
"""

import asyncio
import builtins
import dis
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from litestar_queues.encoding.forms import MISFITS, Untyped
from litestar_queues.encoding.masking import masked
from litestar_queues.encoding.plain import Misfit, is_model, unmarked
from litestar_queues.encoding.sameness import SCALARS, declared, fields_of, same

_MISSING = object()
_BY_IDENTITY: object = object.__eq__
_SIGNS_OF_FIELDS = ("__struct_fields__", "__dataclass_fields__", "__attrs_attrs__", "_fields")
_PLAIN = Untyped()
_READ_ONLY = frozenset(name for name in (*dir(builtins), *dir(str)) if name[0] != "_") - {"setattr", "super", "vars"}


class Layout(NamedTuple):
    """Where the objects of a class keep their state."""

    has_fields: bool
    slots: dict[str, Any]
    """The descriptor of each slot, which reads it without running the class's own code."""
    fields: frozenset[str]
    cached: frozenset[str]
    """What ``cached_property`` and its like work out when it is first read."""
    sets_fields: bool
    """Whether ``__post_init__`` may set a field."""


def _layout_of(kind: Any) -> Layout:
    fields = {"__orig_class__", *(kind.model_fields if is_model(kind) else [each.name for each in declared(kind)])}
    fields.update(getattr(kind, "__struct_fields__", ()))
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    slots = {
        name: each
        for name, each in members.items()
        if inspect.ismemberdescriptor(each) and "__slots__" in vars(each.__objclass__) and not name.startswith("__")
    }
    cached = {name for name, each in members.items() if inspect.ismethoddescriptor(each)}
    # attrs turns a `cached_property` into a slot.
    cached.update(name for name, each in slots.items() if "__attrs_attrs__" in vars(each.__objclass__))
    has_fields = is_model(kind) or any(hasattr(kind, each) for each in _SIGNS_OF_FIELDS)
    hook = members.get("__post_init__") or members.get("__attrs_post_init__")
    sets_fields = hook is not None and not _only_checks(hook, fields)
    return Layout(has_fields, slots, frozenset(fields), frozenset(cached - fields), sets_fields)


def _only_checks(hook: Any, fields: set[str]) -> bool:
    """Whether a hook surely assigns nothing. msgspec can then carry its objects alone, which is far quicker."""
    is_closed = inspect.isfunction(hook) and not hook.__closure__ and set(hook.__code__.co_names) <= _READ_ONLY | fields
    return is_closed and all(each.opname != "STORE_ATTR" for each in dis.get_instructions(hook))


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
    state = state_of(value) if layout.has_fields else {}
    return {name: each for name, each in state.items() if name not in layout.fields}


def needs_mark(value: Any) -> bool:
    """Whether the JSON of an object's fields is not enough to make it again."""
    return layout_of(type(value)).sets_fields or any(
        _plain_data(each) is not _MISSING for each in attributes_of(value).values()
    )


def dump_attributes(given: Any, made: Any) -> dict[str, Any]:
    """Return the data of an object's plain attributes. ``made`` is what its fields alone give.

    Secrets stay in their process, and so does a list or a dict that all such objects share.
    """
    stored = {}
    for name, each in attributes_of(given).items():
        is_shared = isinstance(each, list | dict | set | deque) and state_of(made).get(name) is each
        if not is_shared and (data := _plain_data(each)) is not _MISSING and not _holds_secret({name: unmarked(data)}):
            stored[name] = data
    return stored


def load_attributes(value: Any, stored: Mapping[str, Any]) -> None:
    """Give an object its stored attributes, past any ``__setattr__``. One that its class has no room for is dropped."""
    kind, state = type(value), state_of(value)
    for name, data in stored.items():
        each = _PLAIN.load(data)
        if name in state and _plain_data(state[name]) == data and type(state[name]) is type(each):
            continue  # It may be the very list that a field holds.
        if slot := layout_of(kind).slots.get(name):
            slot.__set__(value, each)
        elif is_model(kind) and name in kind.__private_attributes__:
            value.__pydantic_private__[name] = each
        elif kind.__dictoffset__:
            vars(value)[name] = each


def check_attributes_kept(arrived: Any, given: Any) -> None:
    """Raise if an object within a value has an attribute that may not arrive as it is.

    This takes a whole value, since one object's ``__post_init__`` may set the attributes of those that it holds.
    """
    parts = list(_walk("", arrived, given))
    own = {id(part) for _, _, part in parts}
    for place, theirs, part in parts:
        for name, each in attributes_of(part).items() if type(theirs) is type(part) else ():
            if not _is_kept(theirs, name, each, own):
                cause = f"the attribute `{type(part).__name__}.{name}` is not a field, and may not arrive as it is"
                raise Misfit(f"{cause}; declare it as a field, make it a property, or delete it", place)


def _is_kept(arrived: Any, name: str, given: Any, own: set[int]) -> bool:
    theirs = state_of(arrived).get(name, _MISSING)
    if name not in layout_of(type(arrived)).cached:
        is_sure = theirs is given or id(given) in own or _is_resource(given) or _plain_data(given) is not _MISSING
        return is_sure and _is_made_again(theirs, given, {})
    with suppress(Exception):  # Only working it out again tells a cached value from one that was assigned.
        theirs = getattr(arrived, name)
    return _is_made_again(theirs, given, {})


def _plain_data(value: Any) -> Any:
    try:
        return _PLAIN.dump(value)
    except (*MISFITS, RecursionError):
        return _MISSING


def _holds_secret(data: Any) -> bool:
    return bool(masked(data) != data)


def _is_resource(value: Any) -> bool:
    """Whether it is like a lock or a client, which equals only itself, or is a collection of such."""
    if isinstance(value, list | tuple | deque | set | frozenset | dict):
        return all(map(_is_resource, _parts(value).values()))
    kind: Any = type(value)
    return callable(value) or (kind.__eq__ is _BY_IDENTITY and not layout_of(kind).has_fields)


def _is_made_again(arrived: Any, given: Any, seen: dict[tuple[int, int], object]) -> bool:
    """``seen`` ends the walk round a cycle. It holds each pair, so that their ids are not used again."""
    kind: Any = type(given)
    if type(arrived) is not kind:
        return False
    if kind in SCALARS or isinstance(given, Enum):
        return bool(arrived == given)
    if arrived is given or (pair := (id(arrived), id(given))) in seen:
        return True
    if inspect.isroutine(given) or isinstance(given, type | asyncio.Lock):
        return True  # A new one is all that another process can have. So it is with an object that shows no state.
    seen[pair] = arrived, given
    try:
        if isinstance(given, list | tuple | deque):
            arrived, given = _parts(arrived), _parts(given)
        elif kind.__eq__ is _BY_IDENTITY or layout_of(kind).has_fields:
            arrived, given = (fields_of(each) | _uncached_state(each) for each in (arrived, given))
        elif not isinstance(given, dict):
            return callable(given) or same(arrived, given)
        return arrived.keys() == given.keys() and all(_is_made_again(arrived[key], given[key], seen) for key in given)
    except Exception:  # Some values have no answer to `==`, such as an array.
        return True


def _uncached_state(value: Any) -> dict[str, Any]:
    layout = layout_of(type(value))
    return {name: each for name, each in state_of(value).items() if name not in layout.cached | layout.fields}


def _walk(place: str, arrived: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the place of a value and of each of its parts, the part as it arrived, and as it was given."""
    yield place, arrived, given
    theirs, fields = _parts(arrived), fields_of(given)
    # A plain spelling may have other keys than what arrives, but it has the same order.
    for (key, each), at_its_place in zip((fields or _parts(given)).items(), theirs.values(), strict=False):
        if type(each) not in SCALARS:
            step = f".{key}" if fields else f"[{key}]" if isinstance(given, list | tuple | deque) else "[...]"
            yield from _walk(place + step, theirs.get(key, at_its_place), each)
    for their_key, key in zip(theirs, given, strict=False) if isinstance(given, Mapping) else ():
        if type(key) not in SCALARS:
            yield from _walk(f"{place}[key]", their_key, key)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return {each: each for each in value}
    return value if isinstance(value, Mapping) else fields_of(value)
