"""What data holds that the value which was read from it does not: fields that its class lacks."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec

from litestar_queues.encoding.plain import FIELDS_MARK, UNSET_MARK, Misfit, is_model, mark_of
from litestar_queues.encoding.sameness import declared

_Path: TypeAlias = tuple[str | int, ...]
_WITH_PARTS = (dict, list, tuple)


def check_nothing_dropped(data: Any, value: Any) -> None:
    """Raise if the data gives a field that the value does not have.

    A field that nobody gave is like a parameter that nobody passed, and may go. In a model, that is an unset field.
    In other classes it is ``null``, since a ``None`` that takes the place of a default is written with a mark.
    A class whose values are stored by place may lose no field at all, since the later ones would move up.
    """
    for owner, path in _dropped(data, value):
        field = f" (`{path[-1]}`)" if isinstance(path[-1], str) else ""
        raise Misfit(f"it holds a field that {owner} does not have{field}")


def _dropped(data: Any, value: Any, path: _Path = ()) -> Iterator[tuple[str, _Path]]:
    """Yield the class that lacks each dropped field, and the way to that field."""
    while (mark := mark_of(data)) and not (mark == "dict" and isinstance(data["value"], list)):
        data = data["value"]
    if not isinstance(data, _WITH_PARTS):
        return
    kind: Any = type(value)
    if is_model(kind):
        yield from _dropped_by_model(data, value, path)
    elif (names := _field_names(kind)) is not None:
        stored = data.items() if isinstance(data, dict) else enumerate(data)
        given = {key: each for key, each in stored if each is not None or isinstance(key, int)}
        yield from _dropped_fields(given, value, names, path)
    elif isinstance(value, dict) and isinstance(data, dict):
        yield from _dropped_by_dict(data["value"] if mark else list(data.items()), value, path)
    elif isinstance(value, list | tuple | deque):
        for index, (each, item) in enumerate(zip(data, value, strict=False)):
            yield from _dropped(each, item, (*path, index))
    elif isinstance(value, set | frozenset):
        for each in data:  # A set has no order, so an item may be any of its members.
            if all(any(_dropped(each, member)) for member in value):
                yield from _dropped(each, next(iter(value), None), path)


def _dropped_fields(
    data: Mapping[Any, Any], value: Any, names: Mapping[Any, str], path: _Path
) -> Iterator[tuple[str, _Path]]:
    for key, each in data.items():
        if key not in names:
            yield type(value).__name__, (*path, key)
        elif isinstance(each, _WITH_PARTS):
            yield from _dropped(each, getattr(value, names[key], None), (*path, names[key]))


def _dropped_by_dict(pairs: list[Any], value: dict[Any, Any], path: _Path) -> Iterator[tuple[str, _Path]]:
    if len(pairs) == len(value) and not all(type(key) is str and key in value for key, _ in pairs):
        # Keys such as numbers are stored in another form, but in their order.
        yield from _dropped(pairs, list(value.items()), path)
        return
    for key, each in pairs:
        if type(key) is not str or key not in value:
            yield "its typed dict", (*path, key)
        elif isinstance(each, _WITH_PARTS):
            yield from _dropped(each, value[key], (*path, key))


def _dropped_by_model(data: Any, model: Any, path: _Path) -> Iterator[tuple[str, _Path]]:
    unset = ()
    if isinstance(data, dict) and UNSET_MARK in data:
        unset = data[UNSET_MARK]
        data = data.get(FIELDS_MARK, {key: each for key, each in data.items() if key != UNSET_MARK})
    kind: Any = type(model)
    names = _model_names(kind)
    if "root" in names and model.__pydantic_root_model__:
        found = _dropped(data.get("root", data) if isinstance(data, dict) else data, model.root, ("root",))
    elif isinstance(data, dict):
        found = _dropped_fields(data, model, names | {name: name for name in model.model_extra or ()}, ())
    else:
        return
    for owner, inner in found:
        # Unset fields are listed by name, and stored under aliases such as `userName`.
        if _folded(".".join(map(str, inner))) not in map(_folded, unset) and not _is_its_own(model, inner):
            yield owner, path + inner


def _is_its_own(model: Any, path: _Path) -> bool:
    """Whether the model writes this key too, as one with a serializer does with keys that are no fields."""
    try:
        data = model.model_dump(round_trip=True, warnings=False)
        for step in path:
            data = data[step]
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _folded(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> dict[str | int, str] | None:
    """Return the name of each field by its key, and by its place in an array, if the class has fields."""
    if issubclass(kind, msgspec.Struct):
        tag = kind.__struct_config__.tag_field
        keys = ({tag: tag} if tag else {}) | dict(
            zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True)
        )
    elif is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        keys = {each.name: each.name for each in declared(kind)}
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        keys = {name: name for name in kind._fields}
    else:
        return None
    return keys | dict(enumerate(keys.values()))


@lru_cache(maxsize=1024)
def _model_names(kind: Any) -> dict[str, str]:
    """Return the name of each field by every key under which the model reads or writes it."""
    names = {}
    for name, field in kind.model_fields.items():
        read_as = getattr(field.validation_alias, "choices", [field.validation_alias])
        for alias in (name, field.serialization_alias, *read_as):
            if isinstance(key := getattr(alias, "path", [alias])[0], str):
                names[key] = name
    return names
