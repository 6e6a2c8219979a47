"""The schema: its migrations, its versions, and its life beside an app's own tables."""

import asyncio
import subprocess
import sys

import pytest
from advanced_alchemy.base import orm_registry
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Column, Integer, MetaData, Table

from litestar_queues import SchemaError, include_name
from litestar_queues.store.db.tables import metadata
from tests.support.queue import async_url, run_sql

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


async def test_an_apps_autogenerate_neither_creates_nor_drops_our_tables(open_service, url, engine, caplog):
    Table("orders", apps := MetaData(), Column("id", Integer, primary_key=True))

    async def proposals(**options):
        async with engine.connect() as connection:
            found = await connection.run_sync(
                lambda each: compare_metadata(
                    MigrationContext.configure(each, opts=options), [apps, orm_registry.metadata]
                )
            )
        return {(change, subject.name) for change, subject in found}

    assert await proposals() == {("add_table", "orders")}
    await open_service(queue_backend=engine)
    run_sql(url, "CREATE TABLE obsolete (id integer)")
    run_sql(url, "CREATE TABLE litestar_queues_of_the_app (id integer)")
    Table("litestar_queues_of_the_app", apps, Column("id", Integer))
    with caplog.at_level("INFO", "alembic"):
        for options in ({}, {"include_schemas": True}):
            assert await proposals(**options) == {("add_table", "orders"), ("remove_table", "obsolete")}
    assert "'obsolete'" in caplog.text
    assert "litestar_queues_jobs" not in caplog.text
    assert await proposals(include_name=lambda name, *_: name != "obsolete") == {("add_table", "orders")}


async def test_include_name_hides_our_tables_where_the_plugin_is_off(open_service, engine):
    def proposals(connection, **options):
        options["autogenerate_plugins"] = ["alembic.autogenerate.schemas", "alembic.autogenerate.tables"]
        return compare_metadata(MigrationContext.configure(connection, opts=options), MetaData())

    await open_service()
    async with engine.connect() as connection:
        assert await connection.run_sync(proposals, include_name=include_name) == []
        assert "litestar_queues_jobs" in {table.name for _, table in await connection.run_sync(proposals)}


GENERATE = {
    "advanced-alchemy": """
import litestar_queues
assert "alembic" not in sys.modules
from advanced_alchemy.alembic.commands import AlembicCommands
from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig
commands = AlembicCommands(SQLAlchemyAsyncConfig(connection_string=sys.argv[1]))
commands.init("migrations")
commands.revision("first", autogenerate=True, head="head")
""",
    "alembic": """
from alembic import command, config
command.init(config.Config("alembic.ini"), "migrations", template="async")
env = pathlib.Path("migrations/env.py")
models = "import sqlalchemy; target_metadata = sqlalchemy.MetaData()"
env.write_text(env.read_text().replace("target_metadata = None", models))
settings = config.Config("alembic.ini")
settings.set_main_option("sqlalchemy.url", sys.argv[1])
command.revision(settings, autogenerate=True)
assert "litestar_queues" not in sys.modules
""",
}


@pytest.mark.parametrize("tool", GENERATE)
async def test_a_generated_env_py_leaves_our_tables_alone(open_service, url, tmp_path, tool):
    await open_service()
    run_sql(url, "CREATE TABLE obsolete (id integer)")
    command = [sys.executable, "-c", f"import pathlib, sys{GENERATE[tool]}", async_url(url)]
    await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, check=True, timeout=60)
    [revision] = [each.read_text() for each in tmp_path.glob("migrations/versions/*.py")]
    assert "drop_table('obsolete')" in revision
    assert "litestar_queues" not in revision
