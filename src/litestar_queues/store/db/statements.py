"""Statements that are written once in SQLAlchemy Core and compiled once per dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Select,
    Table,
    Text,
    Update,
    bindparam,
    literal_column,
    true,
    update,
)
from sqlalchemy.engine import Dialect as CoreDialect
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.types import TypeEngine

ColumnType = type[TypeEngine[Any]] | TypeEngine[Any]
PARAMETER_PREFIX = "p_"


def param(name: str, kind: ColumnType = BigInteger) -> ColumnElement[Any]:
    """A value that each call gives by keyword."""
    # SQLAlchemy keeps the names of columns for itself.
    return bindparam(PARAMETER_PREFIX + name, type_=kind)


def constant(value: str | int) -> ColumnElement[Any]:
    """One of our own constants, written into the SQL: a partial index is used only for a value the planner sees."""
    return literal_column(repr(value))


def in_namespace(table: FromClause) -> ColumnElement[bool]:
    return table.c.namespace == NAMESPACE


def as_filter(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Keep a condition from swaying the planner's choice of index."""
    return condition.self_group().is_(true())


def types_of(table: Table, names: Iterable[str]) -> dict[str, ColumnType]:
    return {name: type(table.c[name].type) for name in names}


NAMESPACE = param("namespace", Text)


class Dialect(ABC):
    """The little in which PostgreSQL and SQLite differ."""

    core: CoreDialect
    now: ColumnElement[int]
    """The database's clock."""
    wake: ColumnElement[Any]
    """Returned by a write, this wakes the workers of other processes once it is committed."""
    up_since: ColumnElement[int]
    """When the server started."""
    database_name: Select[Any]

    @abstractmethod
    def schema_of(self, table: Table) -> Select[Any]:
        """The name of the schema in which this connection finds a table, where the database has schemas."""

    @abstractmethod
    def insert(self, table: Table) -> Any:
        """An INSERT that offers ``on_conflict_do_nothing`` and ``on_conflict_do_update``."""

    @abstractmethod
    def rows(self, **columns: ColumnType) -> FromClause:
        """The parameter ``rows``, a list of tuples, as a table."""

    @abstractmethod
    def values(self, name: str, kind: ColumnType) -> Select[Any]:
        """A parameter that is a list, as a table of the one column ``value``."""

    @abstractmethod
    def among(self, column: ColumnElement[Any], choices: Select[Any]) -> ColumnElement[bool]:
        """``column IN choices``, with the choices worked out once and each looked up by index."""

    @abstractmethod
    def looked_up(self, column: ColumnElement[Any], value: ColumnElement[Any]) -> ColumnElement[bool]:
        """``column = value`` in a join, where the column's table must be probed by index and never scanned."""

    @abstractmethod
    def pinned(self, column: ColumnElement[Any], value: ColumnElement[Any]) -> ColumnElement[bool]:
        """``column = value``, in a query that is ordered by that column first."""

    @abstractmethod
    def comma_separated(self, text: ColumnElement[str]) -> ColumnElement[str]:
        """An aggregate of all rows' values."""

    def update_rows(self, table: Table, match: Sequence[str], changes: Sequence[str]) -> Update:
        """An UPDATE from the parameter ``rows``, whose tuples hold the columns to match and then those to change."""
        given = self.rows(**types_of(table, [*match, *changes]))
        first, *rest = match
        conditions = [
            self.looked_up(table.c[first], given.c[first]),
            *(table.c[name] == given.c[name] for name in rest),
        ]
        if "namespace" in table.primary_key.columns:
            conditions.append(as_filter(in_namespace(table)))
        return update(table).where(*conditions).values({name: given.c[name] for name in changes})

    @abstractmethod
    def returning_ids(self, insert: Any) -> Any:
        """Make an INSERT of many jobs wake workers. Where writers overlap, it also returns their ids and the time."""

    @abstractmethod
    def lock(self, name: ColumnElement[str]) -> ColumnElement[Any]:
        """Selected, this holds a lock of that name until the transaction ends."""

    @abstractmethod
    def bind(self, params: dict[str, Any], clock_offset: int) -> None:
        """Add the clock to a call's parameters, and put its lists in the form that ``rows`` and ``values`` read."""


class Compiled(NamedTuple):
    core: Any
    sql: str
    names: tuple[str, ...]
    """The parameters in the order of their places in the SQL."""
    defaults: dict[str, Any]


class Statement:
    """A function from a dialect to a Core statement, as ``@statement`` marks it."""

    def __init__(self, build: Callable[..., Any], *variant: Hashable) -> None:
        self._build = build
        self._variant = variant
        self.compile = cache(self._compile)
        self.variant = cache(self._make_variant)

    def _make_variant(self, *variant: Hashable) -> "Statement":
        return Statement(self._build, *variant)

    def _compile(self, dialect: Dialect) -> Compiled:
        core = self._build(dialect, *self._variant)
        compiled = cast("SQLCompiler", core.compile(dialect=dialect.core))
        names = compiled.positiontup or []
        defaults = {name: compiled.binds[name].value for name in names if not name.startswith(PARAMETER_PREFIX)}
        return Compiled(core, compiled.string, tuple(name.removeprefix(PARAMETER_PREFIX) for name in names), defaults)


statement = Statement
