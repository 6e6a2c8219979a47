"""Attributes that are not fields. They are not stored, so an object keeps only those that reading it sets again."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

from litestar_queues.encoding.plain import Misfit, is_model
from litestar_queues.encoding.sameness import SCALARS, declared, fields_of, same

_MISSING = object()


def _expected_names(kind: Any) -> frozenset[str] | None:
    """Return what an object's ``__dict__`` may hold at no loss, if its class has fields and gives it one."""
    fields = kind.model_fields if is_model(kind) else [each.name for each in declared(kind)]
    has_fields = fields or any(hasattr(kind, each) for each in ("__struct_fields__", "__dataclass_fields__", "_fields"))
    if not (has_fields and kind.__dictoffset__):
        return None
    # `cached_property` and its like work their value out again.
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return frozenset(
        {*fields, "__orig_class__", *(name for name, each in members.items() if inspect.ismethoddescriptor(each))}
    )


expected_names: Callable[[Any], frozenset[str] | None] = lru_cache(maxsize=1024)(_expected_names)


def attributes_of(value: Any) -> list[str]:
    expected = expected_names(type(value))
    return [] if expected is None else [name for name in vars(value) if name not in expected]


def check_attributes_kept(arrived: Any, given: Any, place: str = "") -> None:
    """Raise if an object within a value has an attribute that it lacks on arrival, or that then has another value.

    This takes a whole value, since one object's ``__post_init__`` may set the attributes of those that it holds.
    """
    for name in attributes_of(given) if type(arrived) is type(given) else ():
        if not _is_made_again(vars(arrived).get(name, _MISSING), vars(given)[name]):
            cause = f"the attribute `{type(given).__name__}.{name}` is not a field, and would not arrive as it is"
            raise Misfit(f"{cause}; declare it as a field, or delete it", place)
    for step, theirs, each in _paired(arrived, given):
        check_attributes_kept(theirs, each, place + step)


def _is_made_again(arrived: Any, given: Any) -> bool:
    if type(arrived) is not type(given):
        return False
    if type(given) in SCALARS:
        return bool(arrived == given)
    equals: object = type(given).__eq__
    if callable(given) or (equals is object.__eq__ and not (isinstance(given, Enum) or fields_of(given))):
        return True  # Such as a lock or a client. A new one is all that another process can have.
    try:
        if isinstance(given, dict):
            return arrived.keys() == given.keys() and all(_is_made_again(arrived[key], given[key]) for key in given)
        if isinstance(given, list | tuple):
            return len(arrived) == len(given) and all(map(_is_made_again, arrived, given))
        return same(arrived, given)
    except Exception:  # Some values have no answer to `==`, such as an array.
        return True


def _paired(arrived: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the step to each part of a value, the part as it arrived, and as it was given."""
    theirs, fields = _parts(arrived), fields_of(given)
    # A plain spelling may have other keys than what arrives, but it has the same order.
    for (key, each), at_its_place in zip((fields or _parts(given)).items(), theirs.values(), strict=False):
        if type(each) not in SCALARS:
            step = f".{key}" if fields else f"[{key}]" if isinstance(given, list | tuple | deque) else "[...]"
            yield step, theirs.get(key, at_its_place), each


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return {each: each for each in value}
    return value if isinstance(value, Mapping) else fields_of(value)
