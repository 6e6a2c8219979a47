"""Which values can go round their form, straight through msgspec.

The test is asked of every part of every argument, so it is compiled, as a dataclass's ``__eq__`` is. For
``list[Line]`` it comes to ``type(v) is list and are_lines(v)``, whose loop has the test of a line written into it.
"""

import dataclasses
import enum
import marshal
import operator
from collections import deque
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from keyword import iskeyword
from pathlib import Path, PurePath
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

import msgspec

from litestar_queues.encoding.ambient import is_unsteady
from litestar_queues.encoding.attributes import layout_of, state_of
from litestar_queues.encoding.classes import Field, Record
from litestar_queues.encoding.forms import Checked, Choice, Entries, Form, Items, Moment, Nearest, Scalar, Untyped
from litestar_queues.encoding.plain import TYPE_MARK, zone_of
from litestar_queues.encoding.sameness import SCALARS, declared, same

_ALWAYS_KEPT = SCALARS | {UUID, Decimal, date, timedelta, bytes}
_TEST_OF_ONE = "def {name}(v): return {test}"
_TEST_OF_ALL = """def {name}(values):
    for v in values:
        if not ({test}): return False
    return True"""


class Shortcut:
    """``is_open`` tells a value that needs no marks. If ``needs_trial``, only a trip shows that it arrives equal.

    Only one that ``takes_attributes`` is open to an object with more than its fields. Its trial must look at those.
    """

    def __init__(self, form: Form, *, takes_attributes: bool = False) -> None:
        self.takes_attributes = takes_attributes
        self.needs_trial = form.is_recursive or takes_attributes
        self.is_equal: Callable[[Any, Any], Any] = operator.eq
        """How a trial compares what arrives with what was given."""
        self._globals: dict[str, Any] = {}
        self._functions: dict[tuple[Form, str], str] = {}
        self._sources: list[str] = []
        self._names = self._function(form), self._function(form, _TEST_OF_ALL)

    @cached_property
    def is_open(self) -> Callable[[Any], bool]:
        return self._compiled[0]

    @cached_property
    def are_open(self) -> Callable[[list[Any]], bool]:
        return self._compiled[1]

    @cached_property
    def _compiled(self) -> list[Callable[[Any], bool]]:
        # Compiling as the task is declared would add 0.1 ms to an app's start for each parameter and each result.
        exec("\n".join(self._sources), self._globals)
        return [self._globals[name] for name in self._names]

    def _function(self, form: Form, template: str = _TEST_OF_ONE) -> str:
        """Write the test of a form, and return its name."""
        if (form, template) not in self._functions:
            self._functions[form, template] = name = f"test_{len(self._functions)}"
            test = self._record(form) if isinstance(form, Record) else self._test(form, "v")
            self._sources.append(template.format(name=name, test=test))
        return self._functions[form, template]

    def _name(self, constant: object) -> str:
        self._globals[name := f"constant_{id(constant)}"] = constant
        return name

    def _test(self, form: Form, v: str) -> str:
        """Return the source of the test of a form, for the expression ``v``."""
        match form:
            case Record():
                return f"{self._function(form)}({v})"
            case Choice():
                # An integer that is given for the float may be read as another member.
                kinds = [each.kind for each in form.parts if each.kind not in (int, str, type(None))]
                self.needs_trial |= float in kinds and len(kinds) > 1
                return f"({' or '.join(self._test(each, v) for each in form.parts)})"
            case Items():
                return self._items(form, v)
            case Entries(parts=(keys, values)):
                self.needs_trial |= form.kind is not dict or keys.kind is not str
                tests = f"{self._all(keys, v)} and {self._all(values, f'{v}.values()')}"
                return f"(type({v}) is {self._name(form.kind)} and {TYPE_MARK!r} not in {v} and {tests})"
            case Scalar():
                return self._scalar(form, v)
        self.needs_trial = True
        if isinstance(form, Untyped):
            # A trial overlooks a subclass, such as a StrEnum, since it equals its plain value. marshal raises for one.
            return "True" if isinstance(form, Nearest) else f"{self._name(marshal.dumps)}({v})"
        inner = form.parts[0]  # Of a type with constraints, or of an alias.
        return self._test(inner, v) if isinstance(form, Checked) else f"{self._function(inner)}({v})"

    def _all(self, form: Form, values: str) -> str:
        if isinstance(form, Untyped):
            return self._test(form, f"[*{values}]")
        return f"{self._function(form, _TEST_OF_ALL)}({values})"

    def _items(self, form: Items, v: str) -> str:
        self.needs_trial |= form.kind not in (list, tuple, set, frozenset)
        if form.is_fixed:
            tests = [f"len({v}) == {len(form.parts)}"]
            tests += [self._test(each, f"{v}[{index}]") for index, each in enumerate(form.parts)]
        else:
            tests = [self._all(form.parts[0], v), *[f"{v}.maxlen is None"] * (form.kind is deque)]
        return f"(type({v}) is {self._name(form.kind)} and {' and '.join(tests)})"

    def _scalar(self, form: Scalar, v: str) -> str:
        kind, annotation = form.kind, form.annotation
        if get_origin(annotation) is Literal:
            options = [(type(each), each) for each in get_args(annotation)]
            return f"((type({v}), {v}) in {self._name(options)})"
        is_kind = f"type({v}) is {self._name(kind)}"
        self.needs_trial |= annotation is not kind  # It has constraints.
        if isinstance(form, Moment):
            return f"({is_kind} and ({v}.tzinfo is {self._name(UTC)} or {self._name(_needs_no_zone)}({v})))"
        if kind is float:  # NaN and the infinities are not JSON, and a larger integer would be rounded.
            return f"({is_kind} and {v} - {v} == 0 or type({v}) is int and abs({v}) <= 2**53)"
        is_enum = isinstance(kind, enum.EnumType) and not issubclass(kind, enum.Flag)
        self.needs_trial |= not (kind in _ALWAYS_KEPT or is_enum)
        # A path is of its platform's class, and asyncpg has a UUID of its own.
        return f"isinstance({v}, {self._name(kind)})" if kind in (Path, PurePath, UUID) else is_kind

    def _record(self, form: Record) -> str:
        kind = form.kind
        is_dataclass = dataclasses.is_dataclass(kind) and vars(kind).get("__eq__") is not None
        is_only_fields = (is_dataclass or issubclass(kind, msgspec.Struct)) and not hasattr(kind, "__post_init__")
        self.needs_trial |= not is_only_fields
        if not _compares_all_fields(kind):
            self.is_equal = same
        test = self._key if kind is dict else self._attribute
        tests = [f"type(v) is {self._name(kind)}", *map(test, form.fields), self._holds_no_more(form)]
        if not is_only_fields:  # This is asked late, since the functions that the class names may not exist yet.
            tests.append(f"not {self._name(is_unsteady)}(type(v))")
        return " and ".join(tests)

    def _holds_no_more(self, form: Record) -> str:
        """Return the test that an object has no attribute but its fields. Mostly a count shows that."""
        has_fields, slots, names, _ = layout_of(form.kind)
        # msgspec writes all that an attrs object holds, field or not.
        if not has_fields or (self.takes_attributes and not hasattr(form.kind, "__attrs_attrs__")):
            return "True"
        if not names.issuperset(slots):
            return f"{self._name(names.issuperset)}({self._name(state_of)}(v))"
        if not form.kind.__dictoffset__:
            return "True"
        # Each field has just been read, so it is in the `__dict__` unless the class stood in for it.
        own = [f"{each.name!r} in v.__dict__" for each in form.fields if hasattr(form.kind, each.name)]
        by_count = " and ".join([f"len(v.__dict__) == {len(form.fields)}", *own])
        return f"({by_count} or {self._name(names.issuperset)}(v.__dict__))"

    def _attribute(self, field: Field) -> str:
        v = f"getattr(v, {field.name!r})" if iskeyword(field.name) else f"v.{field.name}"
        return (f"{v} is not None and " if field.marks_none else "") + self._test(field.form, v)

    def _key(self, field: Field) -> str:
        return f"({field.name!r} not in v or {self._test(field.form, f'v[{field.name!r}]')})"


def _compares_all_fields(kind: type) -> bool:
    code = getattr(kind.__eq__, "__code__", None)
    is_written_by_hand = code and not code.co_filename.startswith("<")
    is_compared = (getattr(each, "compare", None) or getattr(each, "eq", False) for each in declared(kind))
    return not is_written_by_hand and all(is_compared)


def _needs_no_zone(moment: datetime | time) -> bool:
    offset = moment.utcoffset() or timedelta()
    is_plain = isinstance(moment.tzinfo, timezone | None) and not (moment.fold or zone_of(moment))
    return is_plain and not offset % timedelta(minutes=1)
