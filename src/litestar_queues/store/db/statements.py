"""Statements that are written once in SQLAlchemy Core, compiled once per dialect, and called as typed functions.

    @statement(str)
    def _select_queues(sql: Dialect, *, ids: list[int]) -> Any:
        return select(jobs.c.queue).where(sql.among(jobs.c.id, sql.values(ids)))

    queues = await _select_queues(db, ids=[1, 2])

The function runs once, with a placeholder for each keyword parameter. Positional ones are real values that choose a
variant of the SQL. A list is read with ``sql.values``, and a list of tuples, named ``rows``, with ``sql.rows``.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import starmap
from operator import itemgetter
from typing import (
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    get_args,
    get_origin,
    overload,
)

from sqlalchemy import (
    BigInteger,
    Boolean,
    ColumnElement,
    FromClause,
    Select,
    Table,
    Text,
    Update,
    bindparam,
    false,
    func,
    literal_column,
    null,
    select,
    true,
    update,
)
from sqlalchemy.engine import Dialect as CoreDialect
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.types import TypeEngine

ColumnType = type[TypeEngine[Any]] | TypeEngine[Any]
PARAMETER_PREFIX = "p_"
PACKED = "packed"
"""The name of a last column that holds the rest of its row as a JSON array."""
_COLUMN_TYPES: dict[object, ColumnType] = {int: BigInteger, str: Text, bool: Boolean}

P = ParamSpec("P")
R = TypeVar("R")


def param(name: str, kind: ColumnType = BigInteger) -> ColumnElement[Any]:
    """The placeholder of a parameter."""
    # SQLAlchemy keeps the names of columns for itself.
    return bindparam(PARAMETER_PREFIX + name, type_=kind)


def constant(value: str | int) -> ColumnElement[Any]:
    """One of our own constants, written into the SQL: a partial index is used only for a value the planner sees."""
    return literal_column(repr(value))


def in_namespace(table: FromClause) -> ColumnElement[bool]:
    return table.c.namespace == NAMESPACE


def as_filter(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Keep a condition from swaying the planner's choice of index.

    Without it, maintenance takes 50,000 of SQLite's steps on a table of 30,000 jobs, and not 600.
    """
    return condition.self_group().is_(true())


def types_of(table: Table, names: Iterable[str]) -> dict[str, ColumnType]:
    return {name: type(table.c[name].type) for name in names}


def or_replacing(insert: Any, *names: str) -> Any:
    """Make an INSERT replace these columns of a row that has its primary key."""
    changes = {name: insert.excluded[name] for name in names}
    return insert.on_conflict_do_update(index_elements=insert.table.primary_key, set_=changes)


NAMESPACE = param("namespace", Text)


class Dialect(ABC):
    """The little in which PostgreSQL and SQLite differ. The defaults are SQLite's, which needs no hints."""

    core: CoreDialect
    insert: Callable[[Table], Any]
    """Makes an INSERT that offers ``on_conflict_do_nothing`` and ``on_conflict_do_update``."""
    now: ColumnElement[int]
    """The database's clock."""
    now_for_one_row: ColumnElement[int]
    """The same, without the subquery that has it worked out only once. That saves 3% of a single enqueue."""
    wake_for_one_row: ColumnElement[Any] = null()
    """Returned by a write of one row, this does what ``waking`` does."""
    up_since: ColumnElement[int] = constant(0)
    """When the server started."""
    elapsed: ColumnElement[int] = constant(0)
    """How long the statement has run, where dead rows can make it slow."""
    epoch: ColumnElement[str] = constant("file")
    """Changes whenever the server ends sessions of its own accord."""
    horizon: Select[Any] = select(null()).where(false())
    """The oldest transaction id that a session's snapshot still needs, unless nothing has been written since."""
    database_name: Select[Any]
    has_locks = False
    """Whether writers overlap, so that ``lock`` does anything."""
    groups_quickly = False
    """Whether one GROUP BY over an index is quicker than a count of each group.

    Over 500,000 jobs PostgreSQL takes 70 ms against 87, and SQLite 79 against 49.
    """

    def schema_of(self, table: Table) -> Select[Any]:
        """The name of the schema in which this connection finds a table, where the database has schemas."""
        return select(null())

    @abstractmethod
    def rows(self, **columns: ColumnType) -> FromClause:
        """The parameter ``rows``, a list of tuples, as a table."""

    def values(self, items: Sequence[object]) -> Select[Any]:
        """A parameter that is a list, as a table of the one column ``value``."""
        placeholder = cast(Any, items)
        return self.unnested(placeholder.key.removeprefix(PARAMETER_PREFIX), placeholder.type)

    @abstractmethod
    def unnested(self, name: str, kind: ColumnType) -> Select[Any]: ...

    def among(self, column: ColumnElement[Any], choices: Select[Any]) -> ColumnElement[bool]:
        """``column IN choices``, with the choices worked out once and each looked up by index."""
        return column.in_(choices)

    def gathered(self, given: FromClause, table: FromClause, addresses: Select[Any]) -> Select[Any]:
        """The addresses in a table that a query finds for each row of ``given``."""
        found = table.alias("found")
        return select(found.c.id).select_from(given.outerjoin(found, found.c.id.in_(addresses.correlate(given))))

    def looked_up(self, column: ColumnElement[Any], value: ColumnElement[Any]) -> ColumnElement[bool]:
        """``column = value`` in a join, where the column's table must be probed by index and never scanned."""
        return column == value

    def pinned(self, column: ColumnElement[Any], value: ColumnElement[Any] | str) -> ColumnElement[bool]:
        """``column = value``, in a query that is ordered by that column first."""
        return column == value

    def address(self, table: FromClause) -> ColumnElement[Any]:
        """The quickest way back to a row. It misses one that has changed since the statement began."""
        return table.c.id

    def packed(self, *columns: ColumnElement[Any]) -> Sequence[ColumnElement[Any]]:
        """The last columns of a wide row, as the driver reads them quickest. The statement's caller sees each of them.

        Python's ``sqlite3`` gives up the GIL for each column of each row. With this a backlog drains 3-10% faster.
        """
        # JSON holds no BLOB, so without the cast one row that a script had given bytes would fail every claim.
        values = (each.cast(Text) if isinstance(each.type, Text) else each for each in columns)
        return [func.json_array(*values).label(PACKED)]

    def joined(self, text: ColumnElement[str], separator: str) -> ColumnElement[str]:
        """An aggregate of all rows' values."""
        return func.group_concat(text, separator)

    def insert_select(self, table: Table, values: Mapping[str, Any], *where: ColumnElement[bool]) -> Any:
        """An INSERT of what these expressions select, by column, into our namespace if the table has them."""
        values = {"namespace": NAMESPACE, **values} if "namespace" in table.c else values
        # Without a WHERE, SQLite would read ON CONFLICT as part of a join.
        chosen = select(*values.values()).where(true(), *where)
        return self.insert(table).from_select(list(values), chosen, include_defaults=False)

    def insert_rows(self, table: Table, names: Iterable[str], **also_set: Any) -> Any:
        """An INSERT from the parameter ``rows``, whose tuples hold these columns."""
        return self.insert_select(table, {**self.rows(**types_of(table, names)).c, **also_set})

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

    def waking(self, write: Any) -> Any:
        """Make a write wake the workers of other processes once it is committed. It may return one column more."""
        return write

    def returning_ids(self, insert: Any) -> Any:
        """Make an INSERT of many jobs wake workers. Where writers overlap, it also returns their ids and the time."""
        return insert

    def lock(self, name: ColumnElement[str]) -> ColumnElement[Any]:
        """Selected, this holds a lock of that name until the transaction ends. A lone writer needs none."""
        return null()

    @abstractmethod
    def bind(self, params: dict[str, Any], clock_offset: int) -> None:
        """Add the clock to a call's parameters, and put its lists in the form that ``rows`` and ``values`` read."""


class Compiled(NamedTuple):
    core: Any
    sql: str
    names: tuple[str, ...]
    """The parameters in the order of their places in the SQL."""
    defaults: dict[str, Any]
    is_packed: bool


class Variant:
    """One form of a statement's SQL."""

    def __init__(self, build: Callable[..., Any], *variant: Hashable) -> None:
        self._build = build
        self._variant = variant
        self.compile = cache(self._compile)

    def _compile(self, dialect: Dialect) -> Compiled:
        parameters = inspect.signature(self._build).parameters.values()
        placeholders = {each.name: _placeholder(each) for each in parameters if each.kind is each.KEYWORD_ONLY}
        core = self._build(dialect, *self._variant, **placeholders)
        compiled = cast("SQLCompiler", core.compile(dialect=dialect.core))
        names = compiled.positiontup or []
        defaults = {name: compiled.binds[name].value for name in names if not name.startswith(PARAMETER_PREFIX)}
        given = tuple(name.removeprefix(PARAMETER_PREFIX) for name in names)
        return Compiled(core, compiled.string, given, defaults, is_packed=PACKED in core.exported_columns)


def _placeholder(parameter: inspect.Parameter) -> ColumnElement[Any]:
    """A list has the type of its items, and an optional value that of its value."""
    kind = parameter.annotation
    while inner := get_args(kind):
        kind = inner[0]
    return param(parameter.name, _COLUMN_TYPES.get(kind, Text))


class Fetches(Protocol):
    def fetch(self, query: Variant, params: dict[str, Any]) -> Awaitable[Sequence[Sequence[Any]]]: ...


class Statement(Generic[P, R]):
    """Called with a connection and its parameters, it returns its rows. ``build`` lends its SQL to another."""

    def __init__(self, build: Callable[Concatenate[Dialect, P], Any], row: Any) -> None:
        self.build = build
        self._variant = cache(partial(Variant, build))
        self._read: Callable[[Any], Iterable[R]] = partial(starmap, row)
        if row is None:
            self._read = lambda rows: ()
        elif row in _COLUMN_TYPES:
            self._read = partial(map, itemgetter(0))
        elif get_origin(row) is tuple:
            self._read = partial(map, tuple)

    async def __call__(self, db: Fetches, /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return [*self._read(await db.fetch(self._variant(*args), kwargs))]


class _Decorator(Generic[R]):
    def __init__(self, row: object) -> None:
        self._row = row

    def __call__(self, build: Callable[Concatenate[Dialect, P], Any]) -> Statement[P, R]:
        return Statement(build, self._row)


@overload
def statement() -> _Decorator[None]: ...
@overload
def statement(row: Callable[..., R]) -> _Decorator[R]: ...
def statement(row: object = None) -> _Decorator[Any]:
    """Mark a statement and the type of its rows.

    That is ``int``, ``str`` or ``bool`` for the first column, a ``tuple[...]``, or anything that takes the columns.
    """
    return _Decorator(row)
