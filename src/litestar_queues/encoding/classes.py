"""The forms of classes with fields: Structs, dataclasses, attrs classes, named tuples and typed dicts."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from typing_extensions import is_typeddict

from litestar_queues.encoding.ambient import is_unsteady, make_again
from litestar_queues.encoding.attributes import CACHED_HASH
from litestar_queues.encoding.forms import MAPPINGS, MISFITS, Form, Nearest, altered, at, bare, expected
from litestar_queues.encoding.plain import MADE, Misfit, mark_of, marked, one, subclasses
from litestar_queues.encoding.sameness import declared, same, same_as_json

_MADE_AGAIN = "__post_init__ and converters run again on arrival, so convert the value before you make the object"


class Field(NamedTuple):
    name: str
    stored_name: str
    form: Form
    is_required: bool
    marks_none: bool
    """Whether ``None`` takes the place of a default. It is then marked, so that no class without the field drops it."""

    def dump(self, value: Any) -> Any:
        data = self.form.dump(value)
        return marked("NoneType", None) if data is None and self.marks_none else data


class ClassForm(Form):
    """The form of a class. A subclass is stored under its name, and found again among those that are imported."""

    def __init__(self, kind: type, form_of: Callable[[Any], Form]) -> None:
        self.kind, self._form_of = kind, form_of

    def dump(self, value: Any) -> Any:
        kind = type(value)
        if kind is self.kind or self.kind not in kind.__mro__ or self.kind is dict:
            return self._dump_own(value)
        if self._subclass(kind.__qualname__) is not kind:
            raise Misfit(f"two subclasses of {self.kind.__name__} are named {kind.__qualname__}; rename one")
        return marked(kind.__qualname__, self._form_of(kind).dump(value))

    def load(self, data: Any) -> Any:
        if (name := mark_of(data)) in (None, "tuple", MADE, self.kind.__name__) or name in MAPPINGS:
            return self._load_own(bare(data))
        return self._form_of(self._subclass(name or "")).load(data["value"])

    def _dump_own(self, value: Any) -> Any:
        raise NotImplementedError

    def _load_own(self, data: Any) -> Any:
        raise NotImplementedError

    def _subclass(self, name: str) -> type:
        # The last is taken, since a reload and `slots=True` both leave an earlier class of the same name behind.
        if not (found := [each for each in subclasses(self.kind) if each.__qualname__ == name]):
            raise Misfit(f"no subclass of {self.kind.__name__} that is imported here is named {name}")
        return found[-1]


class Record(ClassForm):
    """Writes the JSON that msgspec would, one field at a time."""

    def __init__(self, kind: type, form_of: Callable[[Any], Form]) -> None:
        super().__init__(dict if is_typeddict(kind) else kind, form_of)
        self._name = kind.__name__
        config = getattr(kind, "__struct_config__", None)
        self._tag = {config.tag_field: config.tag} if config and config.tag_field else {}
        self._is_tuple = issubclass(kind, tuple)
        self._is_array = config.array_like if config else self._is_tuple
        self._is_closed = bool(config and config.forbid_unknown_fields)
        self.fields: list[Field] = []

    def add(self, field: Field) -> None:
        """Give it a field. That is a step of its own, since the field may lead back to this form."""
        self.fields.append(field)
        self.parts = [*self.parts, field.form]

    @property
    def needs_constructor(self) -> bool:
        """Whether msgspec, which calls no ``__init__``, would make it wrongly.

        It would leave out a cached hash, and let ``__post_init__`` overwrite a stored field that has ``init=False``.
        """
        has_hook = hasattr(self.kind, "__post_init__") or hasattr(self.kind, "__attrs_post_init__")
        hashing = getattr(self.kind.__hash__, "__code__", None)
        return (has_hook and None in self._keywords.values()) or bool(hashing and CACHED_HASH in hashing.co_names)

    def load(self, data: Any) -> Any:
        if mark_of(data) == MADE:
            return self._build(self._by_stored_name(data["value"], is_stored=True), keeps_fields=True)
        return super().load(data)

    def _dump_own(self, value: Any) -> Any:
        if self.kind is dict or type(value) is not self.kind:
            data = self._dump_fields(self._by_stored_name(value))
            arrived = self._try_building(data, explained=MISFITS)
            return data if self.kind is dict else self._dump_own(arrived)
        data = self._dump_fields({each.stored_name: getattr(value, each.name, msgspec.UNSET) for each in self.fields})
        arrived = self._try_building(data, explained=(Misfit,), keeps_fields=is_unsteady(self.kind))
        is_loose = isinstance(self._form_of(Any), Nearest) and self._form_of(Any) in self.within
        if not (same(arrived, value) or (is_loose and same_as_json(arrived, value))):
            for each in self.fields:
                if not same(getattr(arrived, each.name, None), given := getattr(value, each.name, None)):
                    is_stored_whole = each.stored_name in data and same(each.form.load(data[each.stored_name]), given)
                    cause = (
                        f"{self._name} changes this field; {_MADE_AGAIN}" if is_stored_whole else altered(given).cause
                    )
                    raise Misfit(cause, f".{each.stored_name}")
            raise altered(value)
        tagged = [*self._tag.values(), *data.values()] if self._is_array else self._tag | data
        return marked(MADE, tagged) if is_unsteady(self.kind) else tagged

    def _load_own(self, data: Any) -> Any:
        return self._build(self._by_stored_name(data, is_stored=True))

    def _by_stored_name(self, spelt: Any, *, is_stored: bool = False) -> Mapping[str, Any]:
        """Return the fields in a dict or a list. Stored ones may include some that the class has since lost."""
        names = [*self._tag, *(each.stored_name for each in self.fields)]
        if not isinstance(spelt, list | tuple if self._is_array else Mapping):
            raise expected(self._name, spelt)
        fields: Any = dict(zip(names, spelt, strict=False)) if self._is_array else spelt
        if any(fields.get(name, tag) != tag for name, tag in self._tag.items()):
            raise Misfit(f"Expected the tag of `{self._name}`")
        if (self._is_closed or not is_stored) and len(spelt) > len(fields.keys() & names):
            raise Misfit(f"{one(type(spelt))} holds a field that {self._name} does not have")
        return dict(fields)

    def _dump_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            each.stored_name: at(f".{each.stored_name}", each.dump, fields[each.stored_name])
            for each in self.fields
            if fields.get(each.stored_name, msgspec.UNSET) is not msgspec.UNSET
        }

    def _try_building(
        self, data: Mapping[str, Any], explained: tuple[type[Exception], ...], *, keeps_fields: bool = False
    ) -> Any:
        """Build what would arrive. Errors that are not ``explained`` come from the class's own code."""
        try:
            return self._build(data, keeps_fields=keeps_fields)
        except Exception as error:
            if isinstance(error, (RecursionError, *explained)):
                raise
            cause = f"making {one(self.kind)} from its fields raised {type(error).__name__}; {_MADE_AGAIN}"
        for name, each in inspect.signature(self.kind).parameters.items() if self._keywords else ():
            is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if is_required and name not in self._keywords.values():
                cause = f"{self._name} needs `{name}`, which is not a field; make it one, or give it a default"
        raise Misfit(cause)

    def _build(self, data: Mapping[str, Any], *, keeps_fields: bool = False) -> Any:
        values = {}
        for name, stored_name, form, is_required, _ in self.fields:
            if stored_name in data:
                values[name] = at(f".{stored_name}", form.load, data[stored_name])
            elif is_required:
                raise Misfit(f"Object missing required field `{stored_name}`")
        later = {name: values.pop(name) for name, keyword in self._keywords.items() if not keyword and name in values}
        if keeps_fields:  # The class gets copies, since it may change them in place.
            later, values = later | values, deepcopy(values)
        keywords = {self._keywords.get(name) or name: each for name, each in values.items()}
        built = make_again(self.kind, self.kind, keywords) if keeps_fields else self.kind(**keywords)
        assign = msgspec.structs.force_setattr if isinstance(built, msgspec.Struct) else object.__setattr__
        for name, each in later.items():
            assign(built, name, each)
        return built

    @cached_property
    def _keywords(self) -> dict[str, str | None]:
        """The constructor's keyword for each field, or ``None`` for one that it does not take."""
        return {each.name: getattr(each, "alias", each.name) if each.init else None for each in declared(self.kind)}
