"""Parameters that the app fills, read as Litestar reads a handler's."""

from inspect import Parameter
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from litestar.datastructures import ImmutableState
from litestar.di import NamedDependency
from litestar.params import DependencyKwarg, SkipValidationMarker
from litestar.types import Empty
from litestar.typing import FieldDefinition

from litestar_queues.errors import QueueError

_MARKERS = (type(get_args(NamedDependency)[1]), DependencyKwarg)


class _Injected:
    def __repr__(self) -> str:
        return "INJECTED"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise QueueError("This dependency is INJECTED only into a job. Pass it yourself when you call a task directly.")


INJECTED: Any = _Injected()
"""The default of a task's dependency. It tells type checkers that callers leave the parameter out."""


class Need(NamedTuple):
    kind: type | None
    """The class to which the provided value is converted."""
    default: Any
    """What stands in when nothing provides it."""

    @property
    def has_default(self) -> bool:
        return self.default is not Empty


def is_dependency(parameter: Parameter, annotation: Any) -> bool:
    if parameter.default is INJECTED:
        return True
    if parameter.name == "state" and isinstance(annotation, type) and issubclass(annotation, ImmutableState):
        return True
    marks = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return any(isinstance(mark, _MARKERS) for mark in (*marks, parameter.default))


def need_of(parameter: Parameter, annotation: Any) -> Need:
    field = FieldDefinition.from_kwarg(
        annotation=Any if annotation is parameter.empty or isinstance(annotation, str) else annotation,
        name=parameter.name,
        default=Empty if parameter.default is parameter.empty or parameter.default is INJECTED else parameter.default,
    )
    is_unchecked = field.has_metadata(SkipValidationMarker) or getattr(field.kwarg_definition, "skip_validation", False)
    kinds = [each.annotation for each in field.inner_types if not each.is_none_type] if field.is_union else None
    kind, *others = kinds or [field.annotation]
    return Need(
        kind if isinstance(kind, type) and kind is not Any and not others and not is_unchecked else None,
        field.default if field.has_default else None if field.is_optional else Empty,
    )
