"""Bring the tables to version 2."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def add(table, **kinds):
    for name, kind in kinds.items():
        op.add_column(f"litestar_queues_{table}", sa.Column(name, kind))


def upgrade():
    add("jobs", prefetched=sa.Boolean, unfit_count=sa.Integer, limit_key=Name, was_admitted=sa.Boolean)
    add("processes", problem=sa.Text, sync_tasks=sa.Text, back_at=sa.BigInteger)
    add("schedules", overrides=sa.Text, follows=sa.Text, displaced=sa.Text, flips=sa.Integer, flipped_at=sa.BigInteger)
    add("schedules", written_at=sa.BigInteger, spent_early=sa.Text)
    op.create_table(
        "litestar_queues_task_options",
        sa.Column("task_name", Name, primary_key=True),
        sa.Column("namespace", Name, primary_key=True),
        sa.Column("options", sa.Text, nullable=False),
        sa.Column("outvoted", sa.Integer, nullable=False),
    )
    lacks_options = sa.text("""substr(options, 1, 8) = '{"using"' AND finished_at IS NULL""")
    op.create_index(
        "litestar_queues_jobs_lacking_options",
        "litestar_queues_jobs",
        ["namespace"],
        postgresql_where=lacks_options,
        sqlite_where=lacks_options,
    )
    op.execute("UPDATE litestar_queues_meta SET version = 2")
