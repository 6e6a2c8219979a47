"""From an annotation to its form."""

import dataclasses
import sys
import typing
from collections import Counter, OrderedDict, abc
from datetime import datetime, time
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Final, NotRequired, Required, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from typing_extensions import ReadOnly, is_typeddict

from litestar_queues.encoding.classes import Field, Record
from litestar_queues.encoding.forms import (
    COLLECTIONS,
    Checked,
    Choice,
    Entries,
    Form,
    Items,
    Moment,
    Scalar,
    Untyped,
    Wrapper,
)
from litestar_queues.encoding.models import Model, adapted, constrained
from litestar_queues.encoding.plain import is_model, knows_pydantic
from litestar_queues.encoding.sameness import declared

_COLLECTIONS: dict[Any, type] = {
    **{kind: kind for kind in COLLECTIONS},
    **dict.fromkeys((abc.Collection, abc.Sequence, abc.MutableSequence, abc.Iterable), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
}
_MAPPINGS: dict[Any, type] = {dict: dict, abc.Mapping: dict, abc.MutableMapping: dict, OrderedDict: OrderedDict}

signature_namespace: dict[str, Any] = {}
"""The names that this process's apps give their handlers' annotations. A task belongs to no one app."""


class Forms:
    """Builds forms, each class's once. ``untyped`` is the form of whatever is annotated ``Any``, or not at all."""

    def __init__(self, untyped: Untyped) -> None:
        self._untyped = untyped
        self._built: dict[Any, Form] = {}

    def of(self, annotation: Any) -> Form:
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            return self._annotated(args[0], list(args[1:]))
        if origin in (Required, NotRequired, ReadOnly, Final) and args:
            return self.of(args[0])
        if origin is typing.LiteralString:
            return self.of(str)
        if origin in (Any, object) or origin is getattr(sys.modules.get("pydantic"), "JsonValue", Any):
            return self._untyped
        if isinstance(origin, TypeVar):
            return self.of(origin.__bound__ or Any)
        if isinstance(origin, typing.NewType):
            return self.of(origin.__supertype__)
        if type(origin).__name__ == "TypeAliasType":
            return self._alias(annotation, origin, args)
        if origin in (typing.Union, UnionType):
            return self._union(args)
        if origin is tuple and annotation not in (tuple, typing.Tuple) and ... not in args:  # noqa: UP006
            return Items(tuple, list(map(self.of, args)), is_fixed=True)
        if origin in _COLLECTIONS:
            return Items(_COLLECTIONS[origin], [self.of(args[0] if args else Any)], annotated=origin)
        if origin is Counter:
            return Entries(Counter, self.of(args[0] if args else Any), self.of(int))
        if origin in _MAPPINGS:
            return Entries(_MAPPINGS[origin], *map(self.of, args or (Any, Any)))
        if origin in (datetime, time):
            return Moment(origin)
        if isinstance(origin, type):
            return self._built.get(annotation) or self._class(annotation, origin, args)
        return Scalar(NoneType if annotation is None else annotation, None if annotation is None else object)

    def _annotated(self, annotation: Any, marks: list[Any]) -> Form:
        form = self.of(annotation)
        if limits := [each for each in marks if isinstance(each, msgspec.Meta)]:
            if type(form) is Scalar:
                form = Scalar(Annotated[annotation, *limits], form.kind)
            elif form.kind in (datetime, time, list, tuple, set, frozenset, dict):
                form = Checked(form, partial(msgspec.convert, type=Annotated[form.kind, *limits]))
        return constrained(form, annotation, marks)

    def _union(self, members: tuple[Any, ...]) -> Form:
        forms: dict[str, Form] = {}
        for member in members:
            if member is not msgspec.UnsetType:
                name = getattr(get_args(member)[0] if get_origin(member) is Annotated else member, "__name__", "value")
                forms[f"{name} {len(forms)}" if name in forms else name] = self.of(member)
        return Choice(forms)

    def _alias(self, annotation: Any, alias: Any, args: tuple[Any, ...]) -> Form:
        if annotation not in self._built:
            self._built[annotation] = form = Wrapper()
            form.parts = [self.of(_filled(alias.__value__, dict(zip(alias.__type_params__, args, strict=False))))]
        return self._built[annotation]

    def _class(self, annotation: Any, kind: Any, args: tuple[Any, ...]) -> Form:
        if is_model(kind):
            return self._built.setdefault(annotation, Model(kind, self.of))
        if (fields := _fields(kind)) is None:
            return self._built.setdefault(annotation, adapted(kind) if knows_pydantic(kind) else Scalar(annotation))
        hints, variables = _hints(kind), _type_variables(kind, args)
        self._built[annotation] = record = Record(kind, self.of)
        for name, stored_name, *rest in fields:
            record.add(Field(name, stored_name, self.of(_filled(hints.get(name, Any), variables)), *rest))
        return record


def _hints(kind: Any) -> dict[str, Any]:
    """Resolve a class's annotations. ``signature_namespace`` gives only the names that its modules lack."""
    lacking: dict[str, Any] = {}
    while True:
        try:
            return get_type_hints(kind, localns=lacking or None, include_extras=True)
        except NameError as error:
            known = signature_namespace | dict(vars(kind))
            if (name := error.name or "") in lacking or name not in known:
                raise
            lacking[name] = known[name]


def _fields(kind: Any) -> list[tuple[str, str, bool, bool]] | None:
    """Return all that ``Field`` holds of each field but its form, if the class has fields."""
    if issubclass(kind, msgspec.Struct):
        # `msgspec.structs.fields` would resolve the annotations, without `signature_namespace`.
        defaults = dict(zip(kind.__struct_fields__[::-1], kind.__struct_defaults__[::-1], strict=False))
        optional = {name: each for name, each in defaults.items() if each is not msgspec.NODEFAULT}
        return [
            (name, stored_name, name not in optional, optional.get(name) is not None)
            for name, stored_name in zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True)
        ]
    if is_typeddict(kind):
        # `__required_keys__` overlooks the two marks in annotations that are text.
        marks = {name: get_origin(hint) for name, hint in _hints(kind).items()}
        required = {name for name in kind.__required_keys__ if marks[name] is not NotRequired}
        return [(name, name, name in required or mark is Required, False) for name, mark in marks.items()]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [
            (name, name, name not in kind._field_defaults, kind._field_defaults.get(name) is not None)
            for name in kind._fields
        ]
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        # The constructor reports a field that is missing.
        return [(each.name, each.name, False, _has_filled_default(each)) for each in declared(kind)]
    return None


def _has_filled_default(field: Any) -> bool:
    if isinstance(field, dataclasses.Field):
        has_value = field.default is not None and field.default is not dataclasses.MISSING
        return has_value or field.default_factory is not dataclasses.MISSING
    return field.default is not None and field.default is not sys.modules["attr"].NOTHING


def _type_variables(kind: Any, args: tuple[Any, ...]) -> dict[Any, Any]:
    variables = dict(zip(getattr(kind, "__parameters__", ()), args, strict=False))
    for base in getattr(kind, "__orig_bases__", ()):
        if isinstance(parent := get_origin(base), type) and parent is not typing.Generic:
            inherited = _type_variables(parent, tuple(_filled(each, variables) for each in get_args(base)))
            variables = inherited | variables
    return variables


def _filled(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    if variables and get_origin(hint) and (open_ones := getattr(hint, "__parameters__", ())):
        return hint[tuple(variables.get(each, each) for each in open_ones)]
    return hint
