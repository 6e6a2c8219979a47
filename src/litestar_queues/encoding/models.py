"""The forms of pydantic's models, types and constraints. pydantic is used only where the app has imported it."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum, EnumType
from functools import cache, cached_property, partial
from typing import Annotated, Any
from uuid import UUID

import msgspec

from litestar_queues.encoding.ambient import is_unsteady, make_again
from litestar_queues.encoding.attributes import attributes_of, check_attributes_kept, layout_of
from litestar_queues.encoding.classes import ClassForm
from litestar_queues.encoding.forms import (
    Checked,
    Form,
    Moment,
    Nearest,
    Recorded,
    Scalar,
    Untyped,
    altered,
    at,
    bare,
    expected,
)
from litestar_queues.encoding.plain import FIELDS_MARK, TYPE_MARK, UNSET_MARK, Misfit, encode, is_model, one, zone_of
from litestar_queues.encoding.sameness import SCALARS, fields_of, same, same_as_json
from litestar_queues.encoding.surplus import check_nothing_dropped

_WITHOUT_PARTS = SCALARS | {float, bytes, UUID, Decimal, date}
_MARK_IN_BYTES = f'"{TYPE_MARK}":'.encode()
_RECORDED = Recorded()


class Model(ClassForm):
    """A model is stored as its own JSON, with a list of its unset fields.

    Where that would alter it, as with a zone or a validator that reads the clock, its fields are stored one by one,
    and it is put together again without running its validators a second time.
    """

    needs_pydantic = True

    def dump(self, value: Any) -> Any:
        # `Page[int]` is a class that pydantic makes on demand, so a worker may not have it. It equals a `Page`.
        if type(value) is not self.kind and is_model(type(value)) and _origin(type(value)) is _origin(self.kind):
            given, value = value, self.kind.model_construct(value.model_fields_set, **fields_of(value))
            vars(value).update(vars(given))
            if given.__pydantic_private__:
                object.__setattr__(value, "__pydantic_private__", given.__pydantic_private__)
        return super().dump(value)

    def read(self, encoded: str | msgspec.Raw) -> Any:
        """Do as ``load`` does, from JSON that has no ``TYPE_MARK``."""
        text = encoded if isinstance(encoded, str) else str(encoded, "utf-8")
        if UNSET_MARK in text:
            return self._load_own(msgspec.json.decode(text))
        return _validated(self.kind.__name__, self._from_json, text)

    def _dump_own(self, value: Any) -> Any:
        if type(value) is not self.kind:
            value = self._spelt_by(value)
        with suppress(Exception):  # A validator may not take its own output, and can raise anything.
            data = value.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)
            given = _Survey(value)
            data = data | {UNSET_MARK: given.unset} if given.unset else data
            arrived = self._load_own(data)
            is_same = (not given.has_zone and arrived == value) or same(arrived, value)
            is_same = is_same and (not given.subclasses or given.subclasses == _Survey(arrived).subclasses)
            if is_same and not given.is_unsteady:
                if given.has_attributes:
                    check_attributes_kept(arrived, value)
                return data
        fields = {name: at(f".{name}", self._field(name).dump, each) for name, each in fields_of(value).items()}
        data = {FIELDS_MARK: fields, UNSET_MARK: sorted(fields.keys() - value.model_fields_set)}
        arrived, is_loose = self._load_own(data), isinstance(self._form_of(Any), Nearest)
        if not (same(arrived, value) or (is_loose and same_as_json(arrived, value))):
            raise altered(value)
        check_attributes_kept(arrived, value)
        return data

    def _load_own(self, data: Any) -> Any:
        unset: list[str] = []
        if isinstance(data, dict) and UNSET_MARK in data:
            data = dict(data)
            unset = data.pop(UNSET_MARK)
            if FIELDS_MARK in data:
                return self._construct(data[FIELDS_MARK], set(unset))
        if (encoded := encode(data)).find(_MARK_IN_BYTES) >= 0:  # The producer knew the task only by name.
            return _validated(self.kind.__name__, self._from_python, _RECORDED.load(data))
        model = _validated(self.kind.__name__, self._from_json, encoded)
        for path in unset:
            _forget(model, path)
        return model

    @cached_property
    def _from_json(self) -> Callable[[str | bytes], Any]:
        return partial(self.kind.model_validate_json, **_by_any_name())

    def _from_python(self, value: Any) -> Any:
        try:
            return self.kind.model_validate(value, **_by_any_name())
        except sys.modules["pydantic"].ValidationError:  # A strict model takes text for a UUID only from JSON.
            return self._from_json(encode(value))

    def _construct(self, stored: Mapping[str, Any], unset: set[str]) -> Any:
        known, keeps_extra = self.kind.model_fields, self.kind.model_config.get("extra") == "allow"
        for name, field in known.items():
            if field.is_required() and name not in stored:
                raise Misfit(f"Object missing required field `{name}`")
        kept = [name for name in stored if name in known or keeps_extra]
        fields = {name: at(f".{name}", self._field(name).load, stored[name]) for name in kept}
        if not is_unsteady(self.kind):
            return self.kind.model_construct(_fields_set=fields.keys() - unset, **fields)
        # `model_post_init` still runs, so it gets copies.
        model = make_again(self.kind, self.kind.model_construct, deepcopy(fields))
        for name, each in fields.items():
            (vars(model) if name in known else model.model_extra)[name] = each
        object.__setattr__(model, "__pydantic_fields_set__", fields.keys() - unset)
        return model

    def _field(self, name: str) -> Form:
        return self._fields.get(name) or self._form_of(Any)

    @cached_property
    def _fields(self) -> dict[str, Form]:
        forms = {}
        for name, field in self.kind.model_fields.items():
            # A validator function expects the input, and the field holds its output.
            constraints = [each for each in field.metadata if not hasattr(each, "func")]
            form = self._form_of(Annotated[field.annotation, *constraints] if constraints else field.annotation)
            has_enum = any(isinstance(each.kind, EnumType) for each in form.within) and not form.holds(ClassForm)
            # Such a field holds a value if it was given, and a member if that is its default.
            forms[name] = Untyped() if has_enum and self.kind.model_config.get("use_enum_values") else form
        return forms

    def _spelt_by(self, value: Any) -> Any:
        if is_model(type(value)):
            raise expected(self.kind.__name__, value)
        model = _validated(self.kind.__name__, self._from_python, value)
        check_nothing_dropped(value, model)
        return model


class Adapted(Form):
    """A type that only pydantic can write and read, such as ``HttpUrl``."""

    needs_pydantic = True

    def __init__(self, kind: type, adapter: Any) -> None:
        self.kind, self._adapter = kind, adapter

    def dump(self, value: Any) -> Any:
        if hasattr(self.kind, "get_secret_value"):
            raise Misfit(f"{one(self.kind)} would be stored in plain text; pass an id in place of a secret")
        checked = _validated(self.kind.__name__, self._adapter.validate_python, value)
        data = self._adapter.dump_python(checked, mode="json", round_trip=True, warnings=False)
        if not same(self.load(data), checked):
            raise altered(value)
        return data

    def load(self, data: Any) -> Any:
        return _validated(self.kind.__name__, self._adapter.validate_json, encode(bare(data)))


class AdaptedMoment(Checked):
    """``AwareDatetime`` and its like, whose zone pydantic would drop. It is checked only when it is written."""


def adapted(kind: type) -> Form:
    adapter = _adapter(kind)
    if adapter.core_schema["type"] == "datetime":
        return AdaptedMoment(Moment(datetime), partial(_validated, "datetime", adapter.validate_python))
    if adapter.core_schema["type"] == "date":
        return AdaptedMoment(Scalar(date), partial(_validated, "date", adapter.validate_python))
    return Adapted(kind, adapter)


def constrained(inner: Form, annotation: Any, marks: list[Any]) -> Form:
    """Return a form that also checks those of ``Annotated``'s marks that are pydantic's."""
    own = [each for each in marks if _is_constraint(each)]
    if not own or "pydantic" not in sys.modules:
        return inner
    # Built on first use: the type may be one that is still being defined.
    adapter = cache(lambda: _adapter(Annotated[annotation, *own]))
    name = getattr(annotation, "__name__", "value")
    return Checked(inner, lambda value: _validated(name, adapter().validate_python, value), needs_pydantic=True)


def _origin(model: Any) -> Any:
    return getattr(model, "__pydantic_generic_metadata__", {}).get("origin") or model


def _is_constraint(mark: object) -> bool:
    library = type(mark).__module__.partition(".")[0]
    return library in ("pydantic", "annotated_types") or hasattr(mark, "__get_pydantic_core_schema__")


def _adapter(annotation: Any) -> Any:
    pydantic = sys.modules["pydantic"]
    try:
        return pydantic.TypeAdapter(annotation, config={"arbitrary_types_allowed": True})
    except pydantic.PydanticUserError:  # A model or a dataclass brings its own settings.
        return pydantic.TypeAdapter(annotation)


def _validated(name: str, validate: Callable[[Any], Any], value: Any) -> Any:
    try:
        return validate(value)
    except sys.modules["pydantic"].ValidationError as error:
        raise Misfit(f"not a valid {name} ({'; '.join(map(_fault, error.errors()))})") from None


def _fault(fault: Mapping[str, Any]) -> str:
    """Word one of pydantic's faults. Its whole message quotes the input, and so may a parser's or a validator's."""
    may_quote = fault.get("ctx", {}).keys() & {"error", "tag", "reason"}
    cause = fault["type"].replace("_", " ") if may_quote else fault["msg"]
    return f"{'.'.join(map(str, fault['loc']))}: {cause}" if fault["loc"] else str(cause)


@cache
def _by_any_name() -> dict[str, bool]:
    """Before 2.11, pydantic reads a field only under the names that its model allows."""
    version = tuple(map(int, sys.modules["pydantic"].VERSION.split(".")[:2]))
    return {"by_alias": True, "by_name": True} if version >= (2, 11) else {}


class _Survey:
    """What a model holds that ``==`` overlooks."""

    def __init__(self, model: Any) -> None:
        self.unset: list[str] = []
        """The dotted paths of the unset fields."""
        self.has_zone = self.has_attributes = self.is_unsteady = False
        self.subclasses: list[type] = []
        """The classes of the values that may equal a plain one, as a ``StrEnum`` and a ``Counter`` do."""
        self._visit(model, "")

    def _visit(self, value: Any, path: str | None) -> None:
        """``path`` is ``None`` where none can lead, as inside a set."""
        parts: Iterable[tuple[Any, Any]]
        self.is_unsteady |= is_unsteady(kind := type(value))
        if is_model(kind):
            fields, given, extra = vars(value), value.model_fields_set, value.model_extra
            if value.__pydantic_private__:
                self.has_attributes = True
            if not given.issuperset(fields):
                self.has_attributes = self.has_attributes or not layout_of(kind).fields.issuperset(fields)
                if path is None:
                    raise altered(value)
                self.unset += [path + name for name in fields if name not in given]
            parts = (fields | extra if extra else fields).items()
        elif kind is list:
            parts = enumerate(value)
        elif issubclass(kind, (datetime, time)):
            self.has_zone |= value.tzinfo is not UTC and zone_of(value) is not None
            return
        else:
            if kind is not dict and issubclass(kind, (str, int, float, list, dict)):
                self.subclasses.append(kind)
            if issubclass(kind, Enum):
                return
            if kind is deque and value.maxlen is not None:
                raise altered(value)
            self.has_attributes |= bool(attributes_of(value))
            if issubclass(kind, (list, tuple, deque)):
                parts = enumerate(value)
            elif issubclass(kind, (set, frozenset)) or (issubclass(kind, dict) and not all(map(_is_path_step, value))):
                parts, path = enumerate(value.items() if isinstance(value, dict) else value), None
            else:
                parts = (value if isinstance(value, dict) else fields_of(value)).items()
        for step, each in parts:
            if type(each) not in _WITHOUT_PARTS:
                self._visit(each, None if path is None else f"{path}{step}.")


def _is_path_step(key: object) -> bool:
    return type(key) is str and "." not in key


def _forget(value: Any, path: str) -> None:
    """Make the field at a dotted path unset, if the model still has it."""
    *steps, name = path.split(".")
    try:
        for step in steps:
            if isinstance(value, list | tuple | deque):
                value = value[int(step)]
            else:
                value = value[step] if isinstance(value, dict) else getattr(value, step)
        value.model_fields_set.discard(name)
    except (LookupError, AttributeError, ValueError):
        pass
