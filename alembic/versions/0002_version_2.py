"""Bring the tables to version 2."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ALTERED = ("jobs", "processes", "schedules", "rate_windows")
INDEXES_WITH_ID = (
    *("ready", "lanes", "in_line", "running", "filed", "suspended"),
    *("by_partition", "finished_partition", "by_schedule"),
)
# The default method of compression takes longer than all the rest of storing a large value.
LARGE_COLUMNS = (("steps", "arguments"), ("steps", "result"), ("signals", "value"), ("processes", "declares"))
Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def add(table, **kinds):
    for name, kind in kinds.items():
        op.add_column(f"litestar_queues_{table}", sa.Column(name, kind))


def index(table, name, *columns, where, unique=False):
    table, only = f"litestar_queues_{table}", sa.text(where)
    op.create_index(
        f"{table}_{name}", table, list(map(sa.text, columns)), unique=unique, postgresql_where=only, sqlite_where=only
    )


def upgrade():
    if op.get_bind().dialect.name == "postgresql":
        # All at once, so that a deadlock with a running worker comes before the long work and not after it.
        op.execute("LOCK " + ", ".join(f"litestar_queues_{each}" for each in ALTERED))
    upgrade_jobs()
    add_workflows()
    add("processes", problem=sa.Text, lock_epoch=sa.Text, identity=sa.Text, back_at=sa.BigInteger)
    add("schedules", overrides=sa.Text, follows=sa.Text, displaced=sa.Text, flips=sa.Integer, flipped_at=sa.BigInteger)
    add("schedules", written_at=sa.BigInteger, ran_early=sa.Text, run_count=sa.Integer)
    add("rate_windows", frees_at=sa.BigInteger, idle_at=sa.BigInteger)
    index("rate_windows", "frees_at", "namespace", "frees_at", where="frees_at IS NOT NULL")
    op.create_table(
        "litestar_queues_task_options",
        sa.Column("task_name", Name, primary_key=True),
        sa.Column("namespace", Name, primary_key=True),
        sa.Column("options", sa.Text, nullable=False),
        sa.Column("rollback_votes", sa.Integer, nullable=False),
    )
    op.create_table(
        "litestar_queues_completed_slots",
        *(sa.Column(name, Name, primary_key=True) for name in ("name", "namespace", "task_name")),
        sa.Column("slots", sa.Text, nullable=False),
    )
    op.create_table(
        "litestar_queues_task_tallies",
        sa.Column("namespace", Name, primary_key=True),
        sa.Column("period", sa.BigInteger, primary_key=True),
        sa.Column("task_name", Name, primary_key=True),
        sa.Column("bucket", sa.BigInteger, primary_key=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("completed", "failed", "total_time")),
    )
    dialect = op.get_bind().dialect
    if dialect.name == "postgresql" and dialect.server_version_info >= (13,):
        for name in INDEXES_WITH_ID:
            op.execute(f"ALTER INDEX litestar_queues_jobs_{name} SET (deduplicate_items = off)")
    has_lz4 = "SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
    if dialect.name == "postgresql" and op.get_bind().scalar(sa.text(has_lz4)):
        for table, column in LARGE_COLUMNS:
            op.execute(f"ALTER TABLE litestar_queues_{table} ALTER {column} SET COMPRESSION lz4")
    op.execute("UPDATE litestar_queues_meta SET version = 2, oldest_compatible = 2")


def upgrade_jobs():
    add("jobs", prefetched=sa.Boolean, unfit_count=sa.Integer, limit_key=Name)
    # Any running job may hold a place in a limit.
    op.execute("UPDATE litestar_queues_jobs SET prefetched = false, limit_key = task_name WHERE status = 'running'")
    # SQLite can add a constraint only together with a column.
    op.execute(
        'ALTER TABLE litestar_queues_jobs ADD was_admitted BOOLEAN CONSTRAINT "this worker is too old: upgrade '
        "litestar-queues\" CHECK (status <> 'running' OR prefetched IS NOT NULL)"
    )
    add("jobs", parent_id=sa.BigInteger, context=sa.Text)
    op.drop_index("litestar_queues_jobs_running")
    add("jobs", partition_key=Name, due_at=sa.BigInteger)
    index("jobs", "running", "namespace", "limit_key", "partition_key", "id", where="status = 'running'")
    in_line = ("namespace", "limit_key", "queue", "priority DESC", "scheduled_at", "id")
    index("jobs", "in_line", *in_line, where="limit_key IS NOT NULL AND status IN ('pending', 'blocked')")
    op.add_column(
        "litestar_queues_jobs", sa.Column("key_slot", sa.Integer, nullable=False, server_default=sa.text("0"))
    )
    add("jobs", due_by=sa.BigInteger)
    op.drop_index("litestar_queues_jobs_ready")
    flow = "(CASE WHEN schedule_name IS NULL THEN queue ELSE '' END)"
    index("jobs", "ready", "namespace", "priority DESC", flow, "scheduled_at", "id", where="status = 'pending'")
    op.drop_index("litestar_queues_jobs_lanes")
    lanes = ("namespace", "task_name", "queue", "priority DESC", "scheduled_at", "id", "created_at")
    index("jobs", "lanes", *lanes, where="status = 'pending'")
    add("jobs", task_key=Name)
    key = "coalesce(task_key, key)"
    of_key = (key, "task_name", "key_slot", "namespace")
    is_held = f"{key} IS NOT NULL AND finished_at IS NULL AND substr({key}, 1, 10) != 'scheduled:'"
    index("jobs", "key_is_held_upgrade_litestar_queues", *of_key, where=is_held, unique=True)
    op.drop_index("litestar_queues_jobs_finished_key")
    index("jobs", "finished_key", "namespace", key, where=f"{key} IS NOT NULL AND finished_at IS NOT NULL")
    active = "partition_key IS NOT NULL AND finished_at IS NULL"
    index("jobs", "by_partition", "namespace", "partition_key", "id", where=active)
    finished = "partition_key IS NOT NULL AND finished_at IS NOT NULL"
    index("jobs", "finished_partition", "namespace", "partition_key", "id", where=finished)
    in_play = "partition_key <> coalesce(limit_key, '') AND status <> 'scheduled' AND finished_at IS NULL"
    in_play += " AND (status <> 'running' OR limit_key IS NOT NULL)"
    index("jobs", "in_play", "namespace", "partition_key", "status", where=f"partition_key IS NOT NULL AND {in_play}")
    lacks_options = """substr(options, 1, 8) = '{"using"' AND finished_at IS NULL"""
    index("jobs", "lacking_options", "namespace", where=lacks_options)


def add_workflows():
    add("jobs", parent_step=sa.Integer, root_id=sa.BigInteger, waiting_for=sa.Text)
    index("jobs", "children", "namespace", "parent_id", "parent_step", "finished_at", where="parent_id IS NOT NULL")
    op.drop_index("litestar_queues_jobs_filed")
    filed = ("namespace", "status", "task_name", "queue", "id", "created_at", "scheduled_at")
    index("jobs", "filed", *filed, where="status || '' NOT IN ('pending', 'running') AND waiting_for IS NULL")
    suspended = ("namespace", "id", "status", "task_name", "queue", "scheduled_at")
    index("jobs", "suspended", *suspended, where="waiting_for IS NOT NULL")
    begun = "root_id IS NOT NULL AND was_admitted IS NOT NULL AND coalesce(finished_at, 0) = 0"
    index("jobs", "begun", "namespace", "partition_key", where=f"partition_key IS NOT NULL AND {begun}")
    retrying = "retry_count > 0 AND finished_at IS NULL AND waiting_for IS NULL"
    index("jobs", "retrying", "namespace", "task_name", "started_at", where=retrying)
    op.create_table(
        "litestar_queues_steps",
        sa.Column("job_id", sa.BigInteger, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("follows", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("started_at", sa.BigInteger),
        sa.Column("finished_at", sa.BigInteger),
        sa.Column("children", sa.Integer),
        sa.Column("children_ended", sa.Integer),
        sa.Column("is_outdated", sa.Boolean),
        sa.Column("undo_state", sa.Text),
        sa.Column("undo_id", sa.BigInteger),
        sa.Column("undo", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("result", sa.Text),
        sa.Column("arguments", sa.Text, nullable=False),
    )
    op.create_table(
        "litestar_queues_signals",
        sa.Column("job_id", sa.BigInteger, primary_key=True),
        sa.Column("name", Name, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("sent_at", sa.BigInteger, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
    )
