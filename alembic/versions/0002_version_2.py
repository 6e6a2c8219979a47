"""Bring the tables to version 2."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def add(table, **kinds):
    for name, kind in kinds.items():
        op.add_column(f"litestar_queues_{table}", sa.Column(name, kind))


def upgrade():
    add("jobs", prefetched=sa.Boolean, unfit_count=sa.Integer)
    add("processes", problem=sa.Text, sync_tasks=sa.Text)
    op.execute("UPDATE litestar_queues_meta SET version = 2")
