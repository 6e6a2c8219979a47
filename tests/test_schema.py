"""The schema: its migrations, its versions, and its life beside an app's own tables."""

import pytest
from advanced_alchemy.base import orm_registry
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Column, Integer, MetaData, Table

from litestar_queues import SchemaError, include_name
from litestar_queues.store.tables import metadata
from tests.support.queue import run_sql

ALEMBIC = "litestar_queues_alembic_version"
DESCRIPTIONS = {
    "sqlite": [
        """SELECT m.name, c.name, c.type, c."notnull", c.dflt_value, c.pk, m.sql LIKE '%AUTOINCREMENT%'
           FROM sqlite_master m, pragma_table_info(m.name) c WHERE m.type = 'table'""",
        """SELECT tbl_name, replace(replace(replace(sql, '(', ''), ')', ''), '"', '')
           FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL""",
    ],
    "postgresql": [
        """SELECT table_name, column_name, data_type, is_nullable, column_default, collation_name
           FROM information_schema.columns WHERE table_schema = 'public'""",
        "SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'public'",
    ],
}


async def test_the_migrations_give_exactly_the_declared_schema(open_service, url, engine):
    def describe():
        return [
            {row for row in run_sql(url, query) if row[0] != ALEMBIC} for query in DESCRIPTIONS[engine.dialect.name]
        ]

    async with engine.begin() as connection:
        await connection.run_sync(metadata.create_all)
    declared = describe()
    async with engine.begin() as connection:
        await connection.run_sync(metadata.drop_all)
    await open_service()
    assert describe() == declared
    assert any("WHERE" in index for _, index in declared[1])


async def test_without_auto_migrate_an_empty_database_names_the_command(open_service):
    with pytest.raises(SchemaError, match="litestar queues migrate"):
        await open_service(auto_migrate=False)
    await open_service()
    assert await (await open_service(auto_migrate=False)).count_jobs() == 0


async def test_a_newer_schema_is_used_only_if_it_says_that_this_version_can(open_service, url):
    await open_service()
    [(ours,)] = run_sql(url, "SELECT version FROM litestar_queues_meta")
    run_sql(url, "UPDATE litestar_queues_meta SET version = 99")
    run_sql(url, "UPDATE litestar_queues_alembic_version SET version_num = '0099'")
    run_sql(url, "ALTER TABLE litestar_queues_jobs ADD COLUMN novelty text")
    assert (await (await open_service()).enqueue("anything")).status == "pending"

    run_sql(url, "UPDATE litestar_queues_meta SET oldest_compatible = 98")
    tables = [*metadata.tables, ALEMBIC]
    before = [run_sql(url, f"SELECT * FROM {table}") for table in tables]
    with pytest.raises(SchemaError, match=f"schema version 99.*this code has version {ours}"):
        await open_service()
    assert [run_sql(url, f"SELECT * FROM {table}") for table in tables] == before


async def test_an_apps_autogenerate_neither_creates_nor_drops_our_tables(open_service, engine):
    Table("orders", apps := MetaData(), Column("id", Integer, primary_key=True))

    async def proposals(**options):
        async with engine.connect() as connection:
            found = await connection.run_sync(
                lambda each: compare_metadata(
                    MigrationContext.configure(each, opts=options), [apps, orm_registry.metadata]
                )
            )
        return {(change, subject.name) for change, subject in found}

    assert await proposals(include_name=include_name) == {("add_table", "orders")}
    await open_service(queue_backend=engine)
    assert await proposals(include_name=include_name) == {("add_table", "orders")}
    assert ("remove_table", "litestar_queues_jobs") in await proposals()
