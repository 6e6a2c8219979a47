"""Create the tables."""

from uuid import uuid4

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def required(name, kind, **options):
    return sa.Column(name, kind, nullable=False, **options)


def key(*names):
    return [sa.Column(name, Name, primary_key=True) for name in names]


def optional(kind, *names):
    return [sa.Column(name, kind) for name in names]


def index_jobs(name, *columns, where, unique=False):
    op.create_index(
        f"litestar_queues_jobs_{name}",
        "litestar_queues_jobs",
        [*columns, "namespace"] if unique else ["namespace", *map(sa.text, columns)],
        unique=unique,
        postgresql_where=sa.text(where),
        sqlite_where=sa.text(where),
    )


def upgrade():
    op.create_table(
        "litestar_queues_jobs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(required(name, Name) for name in ("namespace", "task_name", "queue", "status")),
        required("priority", sa.Integer),
        *(required(name, sa.Integer, server_default=sa.text("0")) for name in ("fence", "retry_count", "lost_count")),
        required("created_at", sa.BigInteger),
        required("scheduled_at", sa.BigInteger),
        *optional(sa.BigInteger, "started_at", "finished_at", "expires_at", "cancelled_at", "result_ttl"),
        sa.Column("worker_id", Name),
        sa.Column("lease_until", sa.BigInteger),
        *optional(Name, "key", "schedule_name"),
        sa.Column("scheduled_for", sa.BigInteger),
        *optional(sa.Integer, "dispatch_number", "dispatch_fence"),
        sa.Column("dispatch_check_at", sa.BigInteger),
        *optional(sa.Text, "dispatch_name", "options", "metadata", "progress", "error", "result", "failures"),
        required("payload", sa.Text),
        sqlite_autoincrement=True,
    )
    if op.get_bind().dialect.name == "postgresql":
        # Each job leaves two dead rows that claims step over. By default they would pile up to a fifth of the history.
        op.execute("ALTER TABLE litestar_queues_jobs SET (autovacuum_vacuum_scale_factor = 0.02)")
        # Large values are compressed, and the default method takes longer than all the rest of storing them.
        has_lz4 = "SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
        if op.get_bind().scalar(sa.text(has_lz4)):
            op.execute(
                "ALTER TABLE litestar_queues_jobs ALTER payload SET COMPRESSION lz4, ALTER result SET COMPRESSION lz4"
            )
    index_jobs("ready", "priority DESC", "scheduled_at", "id", where="status = 'pending'")
    index_jobs("lanes", "task_name", "queue", "priority DESC", "scheduled_at", "id", where="status = 'pending'")
    index_jobs("later", "scheduled_at", where="status = 'scheduled'")
    index_jobs("running", where="status = 'running'")
    index_jobs("finished", "status", "finished_at", where="finished_at IS NOT NULL")
    filed = ("status", "task_name", "queue", "id", "created_at", "scheduled_at")
    index_jobs("filed", *filed, where="status || '' NOT IN ('pending', 'running')")
    index_jobs("active_key", "key", where="key IS NOT NULL AND finished_at IS NULL", unique=True)
    index_jobs("finished_key", "key", where="key IS NOT NULL AND finished_at IS NOT NULL")
    index_jobs("by_schedule", "schedule_name", "id", where="schedule_name IS NOT NULL")
    index_jobs("expiring", "expires_at", where="expires_at IS NOT NULL AND finished_at IS NULL")
    index_jobs("own_ttl", "(finished_at + result_ttl)", where="result_ttl IS NOT NULL AND finished_at IS NOT NULL")

    op.create_table(
        "litestar_queues_schedules",
        *key("name", "namespace"),
        required("task_name", Name),
        *(required(name, sa.Text) for name in ("timing", "template", "payload")),
        required("fingerprint", Name),
        *(required(name, sa.Boolean) for name in ("declared", "paused", "deleted")),
        required("slot", sa.BigInteger),
        *optional(sa.BigInteger, "spent_slot", "last_run"),
        sa.Column("last_status", sa.Text),
        required("outvoted", sa.Integer),
        required("failure_streak", sa.Integer),
    )
    op.create_index(
        "litestar_queues_schedules_declared",
        "litestar_queues_schedules",
        ["namespace"],
        postgresql_where=sa.text("declared"),
        sqlite_where=sa.text("declared = 1"),
    )
    op.create_table(
        "litestar_queues_declarations",
        *key("task_name", "namespace", "fingerprint"),
        required("first_stored", sa.BigInteger),
    )
    op.create_table(
        "litestar_queues_processes",
        *key("id"),
        required("namespace", Name),
        required("started_at", sa.BigInteger),
        required("lease_until", sa.BigInteger),
        *optional(sa.Text, "worker", "declares"),
    )
    op.create_table("litestar_queues_paused_queues", *key("namespace", "queue"))
    op.create_table("litestar_queues_rate_windows", *key("task_name", "namespace", "kind"), required("spent", sa.Text))
    op.create_table(
        "litestar_queues_tallies",
        *key("namespace"),
        sa.Column("minute", sa.BigInteger, primary_key=True),
        *(required(name, sa.BigInteger) for name in ("completed", "failed", "total_wait", "longest_wait")),
        required("tallied_until", sa.BigInteger),
    )

    meta = op.create_table(
        "litestar_queues_meta",
        sa.Column("installation", sa.Text, primary_key=True),
        required("version", sa.Integer),
        required("oldest_compatible", sa.Integer),
    )
    op.bulk_insert(meta, [{"installation": uuid4().hex, "version": 1, "oldest_compatible": 1}])
