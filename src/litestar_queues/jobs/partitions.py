"""Partitions: the jobs of a task, told apart by one of their arguments."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import date
from enum import Enum
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, NamedTuple, Self, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from litestar_queues import validation
from litestar_queues.encoding.signature import Signature
from litestar_queues.errors import ConfigurationError, PayloadError
from litestar_queues.formatting import brief, suggestion
from litestar_queues.jobs.options import Limits, check_options

MARK = "\x1f"
"""A partition's key is its value and then its group, each after this mark, which no name can hold."""


@dataclass(frozen=True)
class Partition:
    """Makes each value of an argument a partition. Partitions take turns, and each has these limits to itself.

    Attributes:
        by: A parameter of the task, or a field of one: ``"customer_id"``, ``"order.id"``.
        max_concurrent: How many jobs of one partition run at a time, across all workers.
        rate_limit: How often jobs of one partition start, such as ``"10/s"``.
        ordered: Run a partition's jobs one at a time, in the order in which they were enqueued.
        group: Tasks of one group share their partitions. By default it is the task's name.
    """

    by: str
    _: KW_ONLY
    max_concurrent: int | None = None
    rate_limit: str | None = None
    ordered: bool = False
    group: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "by", validation.name(self.by, "The first argument of Partition"))
        if self.group is not None:
            object.__setattr__(self, "group", validation.name(self.group, "A partition's group"))
        if not isinstance(self.ordered, bool):
            raise ConfigurationError(f"ordered must be True or False, not {brief(self.ordered)}.")
        if self.limits.ordered and self.max_concurrent not in (None, 1):
            raise ConfigurationError("An ordered partition runs one job at a time, so leave max_concurrent out.")

    @cached_property
    def limits(self) -> Limits:
        given = {"max_concurrent": self.max_concurrent, "rate_limit": self.rate_limit}
        limits = Limits(**check_options(given, frozenset(given)))
        return limits._replace(max_concurrent=1, ordered=True) if self.ordered else limits


class Selector(NamedTuple):
    """Finds the partition of a call. It is stored with a task's options, for producers that know only its name."""

    group: str
    parameter: str
    position: int | None
    fields: Sequence[str]
    default: str | None

    @classmethod
    def of(cls, partition: Partition, task_name: str, signature: Signature) -> Self:
        name, *fields = (part.strip() for part in partition.by.split("."))
        given = signature.parameters
        if name not in given or given[name].kind in (given[name].VAR_POSITIONAL, given[name].VAR_KEYWORD):
            hint = suggestion(name, given) or f" Its parameters are: {', '.join(given) or 'none'}."
            raise ConfigurationError(f"Partition({partition.by!r}) names no parameter of {task_name!r}.{hint}")
        _check_fields(signature.annotation_of(name), fields, partition.by)
        position = None if given[name].kind is given[name].KEYWORD_ONLY else list(given).index(name)
        selector = cls(partition.group or task_name, name, position, fields, None)
        with suppress(PayloadError, LookupError):
            return selector._replace(default=selector.key_of((), {name: given[name].default}))
        return selector

    def key_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Raises ``LookupError`` if the call lacks the argument or its field."""
        if self.position is not None and self.position < len(args):
            value = args[self.position]
        elif self.default and self.parameter not in kwargs:
            return self.default
        else:
            value = kwargs[self.parameter]
        for field in self.fields:
            if isinstance(value, Mapping):
                value = value[field]
            elif (value := getattr(value, field, self)) is self:
                raise LookupError(field)
        if (text := as_text(value)) is None:
            raise PayloadError(
                f"{self.path!r} names the job's partition, so it must be a whole number, a UUID, a date or text of 1 "
                f"to {validation.MAX_NAME_LENGTH} characters with no control characters. "
                f"This {type(value).__name__} is none of them."
            )
        return self.key_for(text)

    def key_for(self, value: str) -> str:
        return f"{MARK}{value}{MARK}{self.group}"

    @property
    def path(self) -> str:
        return ".".join([self.parameter, *self.fields])


def as_text(value: object) -> str | None:
    """Return a partition's value as it is stored, so that 42 and "42" are one, or ``None`` if it cannot be one."""
    value = value.value if isinstance(value, Enum) else value
    if isinstance(value, int | str | UUID | date):
        with suppress(ConfigurationError):
            return validation.name(str(value), "")
    return None


def value_and_group(key: str) -> tuple[str, str]:
    _, value, group = key.split(MARK)
    return value, group


def _check_fields(kind: Any, fields: Sequence[str], path: str) -> None:
    """Follow the path for as long as annotations tell what lies on it."""
    for field in fields:
        if get_origin(kind) in (Union, UnionType) and len(members := get_args(kind)) == 2 and NoneType in members:
            kind = members[1] if members[0] is NoneType else members[0]
        if not isinstance(kind, type) or kind is Any or kind in (object, dict):
            return
        try:
            known = get_type_hints(kind)
        except NameError:
            return
        if field not in known and not hasattr(kind, field):
            raise ConfigurationError(
                f"Partition({path!r}): {kind.__name__} has no field {field!r}.{suggestion(field, known)}"
            )
        kind = known.get(field)
