"""How PostgreSQL and SQLite each read a batch, tell the time and wake a worker."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Select,
    Table,
    Text,
    any_,
    cast,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.sql import expression

from litestar_queues.store.db.statements import NAMESPACE, ColumnType, Dialect, constant, param
from litestar_queues.times import SECOND

WAKE_CHANNEL = "litestar_queues"
_encode = msgspec.json.Encoder().encode


def _in_micros(time: Any) -> ColumnElement[int]:
    return cast(func.date_part(constant("epoch"), time) * constant(SECOND), BigInteger)


def _on_our_clock(moment: Any) -> ColumnElement[int]:
    return _in_micros(moment) + param("clock")


def _select_horizon() -> Select[Any]:
    session = expression.table("pg_stat_activity", *map(expression.column, ("backend_xmin", "datname", "usesysid"))).c
    age, here = func.age(session.backend_xmin), func.current_database()
    # Autovacuum has no user, and keeps no dead rows. A standby's sender has no database, and may.
    counts = session.usesysid.is_not(None) & (func.coalesce(session.datname, here) == here)
    return select(cast(session.backend_xmin, Text)).where(counts, age > constant(0)).order_by(age.desc()).limit(1)


class PostgresDialect(Dialect):
    core = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    insert = staticmethod(postgresql.insert)
    now_for_one_row = _on_our_clock(func.statement_timestamp())
    now = select(now_for_one_row).scalar_subquery()
    up_since = _on_our_clock(func.pg_postmaster_start_time())
    elapsed = _in_micros(func.clock_timestamp() - func.statement_timestamp())
    # A restart or a failover changes the first part, and a crash the second. PostgreSQL 14 has added the third.
    epoch = literal_column(
        "concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), "
        "(SELECT extract(epoch FROM stats_reset) FROM pg_stat_bgwriter), "
        "(SELECT to_jsonb(d) ->> 'sessions_killed' FROM pg_stat_database d WHERE datname = current_database()))"
    )
    horizon = _select_horizon()
    database_name = select(func.current_database())
    has_locks = groups_quickly = True
    wake_for_one_row = func.pg_notify(constant(WAKE_CHANNEL), NAMESPACE).is_(None)
    _wake = select(wake_for_one_row).scalar_subquery()

    def schema_of(self, table: Table) -> Select[Any]:
        address = func.pg_identify_object_as_address(
            func.to_regclass(constant("pg_class")), func.to_regclass(constant(table.name)), constant(0)
        )
        return select(literal_column("object_names[1]")).select_from(address)

    def rows(self, **columns: ColumnType) -> FromClause:
        arrays = [param(f"rows_{place}", postgresql.ARRAY(kind)) for place, kind in enumerate(columns.values())]
        return func.unnest(*arrays).table_valued(*columns).render_derived("given")

    def unnested(self, name: str, kind: ColumnType) -> Select[Any]:
        return select(func.unnest(param(name, postgresql.ARRAY(kind))).label("value"))

    def among(self, column: ColumnElement[Any], choices: Select[Any]) -> ColumnElement[bool]:
        # With a plain IN and stale statistics, a cancel and a retry read 90,000 rows of a table of 30,000, and not 10.
        return column == any_(func.array(choices.scalar_subquery()))

    def gathered(self, given: FromClause, table: FromClause, addresses: Select[Any]) -> Select[Any]:
        return select(func.unnest(func.array(addresses.correlate(given).scalar_subquery()))).select_from(given)

    def looked_up(self, column: ColumnElement[Any], value: ColumnElement[Any]) -> ColumnElement[bool]:
        # A plain equality lets a plan that was made while the table was tiny walk all of it, once per row:
        # 32,000 rows read to complete six jobs.
        return column == any_(postgresql.array([value]))

    def pinned(self, column: ColumnElement[Any], value: ColumnElement[Any] | str) -> ColumnElement[bool]:
        # Given an equality, the planner drops the column from the order, and may then walk all of some other index:
        # 10,000 rows more for each claim behind a backlog of that size.
        return column.between(value, value)

    def address(self, table: FromClause) -> ColumnElement[Any]:
        return literal_column(f"{table.description}.ctid")

    def packed(self, *columns: ColumnElement[Any]) -> Sequence[ColumnElement[Any]]:
        return columns

    def joined(self, text: ColumnElement[str], separator: str) -> ColumnElement[str]:
        return func.string_agg(text, separator)

    def waking(self, write: Any) -> Any:
        return write.returning(self._wake)

    def returning_ids(self, insert: Any) -> Any:
        new = insert.returning(insert.table.c.id).cte("new")
        return select(func.array_agg(new.c.id), self.now, self._wake)

    def lock(self, name: ColumnElement[str]) -> ColumnElement[Any]:
        return func.pg_advisory_xact_lock(func.hashtext(constant(WAKE_CHANNEL)), func.hashtext(name))

    def bind(self, params: dict[str, Any], clock_offset: int) -> None:
        params["clock"] = clock_offset
        if "rows" in params:
            for place, column in enumerate(zip(*params.pop("rows"), strict=True)):
                # `unnest` pads a short array with nulls, and the driver takes 0.25 µs for each one that it sends.
                is_all_null = column[0] is None and column.count(None) == len(column)
                params[f"rows_{place}"] = [] if is_all_null else list(column)


class SqliteDialect(Dialect):
    """Batches travel as JSON: one step of one statement, however many rows, with the GIL released."""

    core = sqlite.dialect(paramstyle="qmark")
    insert = staticmethod(sqlite.insert)
    # All users of a file share one machine, and SQLite's own clock stops at milliseconds.
    now = now_for_one_row = param("clock")
    database_name = select(func.pragma_database_list().table_valued("file").c.file)

    def rows(self, **columns: ColumnType) -> FromClause:
        row = func.json_each(param("rows")).table_valued("value").c.value
        fields = (func.json_extract(row, constant(f"$[{place}]")).label(name) for place, name in enumerate(columns))
        return select(*fields).subquery("given")

    def unnested(self, name: str, kind: ColumnType) -> Select[Any]:
        return select(func.json_each(param(name)).table_valued("value").c.value)

    def bind(self, params: dict[str, Any], clock_offset: int) -> None:
        params["clock"] = time.time_ns() // 1000 + clock_offset
        for name, value in params.items():
            if type(value) is list:
                params[name] = _encode(value).decode()


POSTGRES = PostgresDialect()
SQLITE = SqliteDialect()
