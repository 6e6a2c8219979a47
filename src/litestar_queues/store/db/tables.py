"""The schema. Times are microseconds since 1970 and JSON is text, so that no driver or engine can alter either."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, CheckConstraint, Column, Index, Integer, MetaData, Table, Text, text

PREFIX = "litestar_queues_"

# Private, so that the app's create_all and autogenerate never own these tables.
metadata = MetaData()

Name = Text().with_variant(Text(collation="C"), "postgresql")

# Workers of schema version 1 know nothing of blocked jobs. This stops their claims, and is what they then log.
_TOO_OLD = "this worker is too old: upgrade litestar-queues"

meta = Table(
    f"{PREFIX}meta",
    metadata,
    Column("installation", Text, primary_key=True),
    Column("version", Integer, nullable=False),
    Column("oldest_compatible", Integer, nullable=False),
)

jobs = Table(
    f"{PREFIX}jobs",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("namespace", Name, nullable=False),
    Column("task_name", Name, nullable=False),
    Column("queue", Name, nullable=False),
    # A waiting job is 'scheduled' until a worker finds it due and makes it 'pending'. On a limit it is 'blocked'.
    Column("status", Name, nullable=False),
    Column("priority", Integer, nullable=False),
    # Rises with each claim and each outcome. A write that names an older value changes nothing.
    Column("fence", Integer, nullable=False, server_default=text("0")),
    Column("retry_count", Integer, nullable=False, server_default=text("0")),
    Column("lost_count", Integer, nullable=False, server_default=text("0")),
    Column("created_at", BigInteger, nullable=False),
    Column("scheduled_at", BigInteger, nullable=False),
    Column("started_at", BigInteger),
    Column("finished_at", BigInteger),
    Column("expires_at", BigInteger),
    Column("cancelled_at", BigInteger),
    Column("result_ttl", BigInteger),
    Column("worker_id", Name),
    # The lease that came with the claim. The worker's row in `processes` extends it.
    Column("lease_until", BigInteger),
    # A key that is unique in its namespace: a schedule's, or any that version 1 stored. See `task_key`.
    Column("key", Name),
    Column("schedule_name", Name),
    Column("scheduled_for", BigInteger),
    # Under a cloud back end: the latest dispatch, the fence that it was made for, and when to ask after it.
    Column("dispatch_number", Integer),
    Column("dispatch_fence", Integer),
    Column("dispatch_check_at", BigInteger),
    Column("dispatch_name", Text),
    Column("options", Text),
    Column("metadata", Text),
    Column("progress", Text),
    Column("error", Text),
    Column("result", Text),
    Column("failures", Text),
    Column("payload", Text, nullable=False),
    # Of a running job: it was claimed ahead of a free slot, and its worker has not yet said that it has started.
    Column("prefetched", Boolean, CheckConstraint("status <> 'running' OR prefetched IS NOT NULL", name=_TOO_OLD)),
    # How often it was put off because it did not fit its task.
    Column("unfit_count", Integer),
    # The limit that it waits on, or in which it holds a place while it runs.
    Column("limit_key", Name),
    # It has had an attempt, or been about to, so a rate never drops it.
    Column("was_admitted", Boolean),
    # The workflow that called it, or the job whose failure it follows.
    Column("parent_id", BigInteger),
    # The caller's values of the propagated context variables, as JSON.
    Column("context", Text),
    Column("partition_key", Name),
    # When it fell due, while `scheduled_at` holds the later turn that its partition gave it.
    Column("due_at", BigInteger),
    # A key that belongs to its task. A job has this or `key`, and `job_rows.key_of` reads either.
    Column("task_key", Name),
    # Rises for a job that must follow another with its key, so that both can be active.
    Column("key_slot", Integer, nullable=False, server_default=text("0")),
    # The time past which a debounce may not put it off. It is 0 until a second request, and null with no debounce.
    Column("due_by", BigInteger),
    # Of a child: the entry in its parent's journal that stands for it.
    Column("parent_step", Integer),
    # The first job of its tree. A job that is no child gets its own id when it first waits, calls or can be undone.
    Column("root_id", BigInteger),
    # The waits of a suspended workflow, as JSON. It is 'scheduled' if one of them has an end, and else 'waiting'.
    Column("waiting_for", Text),
    sqlite_autoincrement=True,
)

UNFILED = "('pending', 'running')"


def _index(name: str, *columns: Any, where: str, unique: bool = False) -> None:
    only = text(where)
    # PostgreSQL looks a list of keys up only in an index's first column. The same goes for the primary keys below.
    ordered = (*columns, jobs.c.namespace) if unique else (jobs.c.namespace, *columns)
    # With the id no two keys are equal, and PostgreSQL's look for equal ones takes 7% of a bulk enqueue.
    storage = {"deduplicate_items": "off"} if any(each is jobs.c.id for each in columns) else {}
    Index(
        f"{jobs.name}_{name}",
        *ordered,
        unique=unique,
        postgresql_where=only,
        sqlite_where=only,
        postgresql_with=storage,
    )


# Every index is partial, so a job pays only for those of its state and of the options it uses.
_job = jobs.c
# What takes turns within a priority: each queue, and the jobs of schedules as one more.
_FLOW = "(CASE WHEN schedule_name IS NULL THEN queue ELSE '' END)"
_index("ready", _job.priority.desc(), text(_FLOW), _job.scheduled_at, _job.id, where="status = 'pending'")
_lanes = (_job.task_name, _job.queue, _job.priority.desc(), _job.scheduled_at, _job.id, _job.created_at)
_index("lanes", *_lanes, where="status = 'pending'")
_index("later", _job.scheduled_at, where="status = 'scheduled'")
IN_LINE = "('pending', 'blocked')"
_in_line = (_job.limit_key, _job.queue, _job.priority.desc(), _job.scheduled_at, _job.id)
_index("in_line", *_in_line, where=f"limit_key IS NOT NULL AND status IN {IN_LINE}")
# Without the id all its keys would be equal, and PostgreSQL would spend a fifth of each claim on merging them.
_index("running", _job.limit_key, _job.partition_key, _job.id, where="status = 'running'")
_index("finished", _job.status, _job.finished_at, where="finished_at IS NOT NULL")
# For searches alone. The empty string keeps PostgreSQL from seeing that it could serve the worker's statements.
_filed = (_job.status, _job.task_name, _job.queue, _job.id, _job.created_at, _job.scheduled_at)
_index("filed", *_filed, where=f"status || '' NOT IN {UNFILED} AND waiting_for IS NULL")
_index(
    "suspended", _job.id, _job.status, _job.task_name, _job.queue, _job.scheduled_at, where="waiting_for IS NOT NULL"
)
_index("active_key", _job.key, where="key IS NOT NULL AND finished_at IS NULL", unique=True)
_KEY = "coalesce(task_key, key)"
# Its name is what a producer of schema version 1 reports when it meets a key that it cannot see.
_index(
    "key_is_held_upgrade_litestar_queues",
    *(text(_KEY), _job.task_name, _job.key_slot),
    where=f"{_KEY} IS NOT NULL AND finished_at IS NULL AND substr({_KEY}, 1, 10) != 'scheduled:'",
    unique=True,
)
_index("finished_key", text(_KEY), where=f"{_KEY} IS NOT NULL AND finished_at IS NOT NULL")
_index("by_partition", _job.partition_key, _job.id, where="partition_key IS NOT NULL AND finished_at IS NULL")
# An ordered partition stays with a workflow that has begun. The coalesce keeps its search out of `by_partition`.
_has_begun = "root_id IS NOT NULL AND was_admitted IS NOT NULL AND coalesce(finished_at, 0) = 0"
_index("begun", _job.partition_key, where=f"partition_key IS NOT NULL AND {_has_begun}")
_index("finished_partition", _job.partition_key, _job.id, where="partition_key IS NOT NULL AND finished_at IS NOT NULL")
# A partition's active jobs that `in_line` and `running` do not find under its key: those that are about to run, wait on
# something else, or run under their task's limit too.
_in_play = "partition_key <> coalesce(limit_key, '') AND status <> 'scheduled' AND finished_at IS NULL"
_in_play += " AND (status <> 'running' OR limit_key IS NOT NULL)"
_index("in_play", _job.partition_key, _job.status, where=f"partition_key IS NOT NULL AND {_in_play}")
_index("by_schedule", _job.schedule_name, _job.id, where="schedule_name IS NOT NULL")
_index("children", _job.parent_id, _job.parent_step, _job.finished_at, where="parent_id IS NOT NULL")
_index("expiring", _job.expires_at, where="expires_at IS NOT NULL AND finished_at IS NULL")
_index("own_ttl", _job.finished_at + _job.result_ttl, where="result_ttl IS NOT NULL AND finished_at IS NOT NULL")
# Jobs whose last attempt failed and which will be tried again.
_retrying = "retry_count > 0 AND finished_at IS NULL AND waiting_for IS NULL"
_index("retrying", _job.task_name, _job.started_at, where=_retrying)
# Jobs that were enqueued by name before any process had stored their task's options.
LACKS_OPTIONS = """substr(options, 1, 8) = '{"using"' AND finished_at IS NULL"""
_index("lacking_options", where=LACKS_OPTIONS)

# The journals of workflows. `jobs.journal.Entry` explains the columns.
steps = Table(
    f"{PREFIX}steps",
    metadata,
    Column("job_id", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("follows", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("due_at", BigInteger),
    Column("started_at", BigInteger),
    Column("finished_at", BigInteger),
    Column("children", Integer),
    Column("children_ended", Integer),
    Column("is_outdated", Boolean),
    Column("undo_state", Text),
    Column("undo_id", BigInteger),
    Column("undo", Text),
    Column("error", Text),
    Column("result", Text),
    Column("arguments", Text, nullable=False),
)

# The signals that their jobs have not received yet.
signals = Table(
    f"{PREFIX}signals",
    metadata,
    Column("job_id", BigInteger, primary_key=True),
    Column("name", Name, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("sent_at", BigInteger, nullable=False),
    Column("value", Text, nullable=False),
)

schedules = Table(
    f"{PREFIX}schedules",
    metadata,
    Column("name", Name, primary_key=True),
    Column("namespace", Name, primary_key=True),
    Column("task_name", Name, nullable=False),
    Column("timing", Text, nullable=False),
    Column("template", Text, nullable=False),
    Column("payload", Text, nullable=False),
    # Empty once the schedule is retired.
    Column("fingerprint", Name, nullable=False),
    Column("declared", Boolean, nullable=False),
    Column("paused", Boolean, nullable=False),
    Column("deleted", Boolean, nullable=False),
    # The slot of the active occurrence, and the latest slot whose occurrence has ended. A finished schedule's
    # slot is later than every time.
    Column("slot", BigInteger, nullable=False),
    Column("spent_slot", BigInteger, key="ended_slot"),
    Column("last_run", BigInteger),
    Column("last_status", Text),
    # How many maintenance runs in a row came from older code.
    Column("outvoted", Integer, key="rollback_votes", nullable=False),
    # How many occurrences have failed or expired since one completed.
    Column("failure_streak", Integer, nullable=False),
    # Of a registered schedule: the options that using(...) set, and its fingerprint followed by the task's options
    # as they were when `template` was made from the two.
    Column("overrides", Text),
    Column("follows", Text),
    # The slots that earlier definitions were waiting for, by timetable. An ending clears them.
    Column("displaced", Text),
    # How often in a row an earlier definition has come back, and when it last did.
    Column("flips", Integer),
    Column("flipped_at", BigInteger),
    # The latest time that the clock showed at a write, and the slots that ran while it was ahead or by a backfill.
    Column("written_at", BigInteger),
    Column("ran_early", Text),
    # How many occurrences have run since it was first given max_runs, less one that it has inherited.
    Column("run_count", Integer),
)
Index(
    f"{schedules.name}_declared",
    schedules.c.namespace,
    postgresql_where=text("declared"),
    sqlite_where=text("declared = 1"),
)

# The job options of each task, as JSON, from the version of the code that holds.
task_options = Table(
    f"{PREFIX}task_options",
    metadata,
    Column("task_name", Name, primary_key=True),
    Column("namespace", Name, primary_key=True),
    Column("options", Text, nullable=False),
    Column("rollback_votes", Integer, nullable=False),
)

# The slots of a schedule whose completed jobs retention has removed. It is no column of the schedule, whose row each
# occurrence writes.
completed_slots = Table(
    f"{PREFIX}completed_slots",
    metadata,
    Column("name", Name, primary_key=True),
    Column("namespace", Name, primary_key=True),
    Column("task_name", Name, primary_key=True),
    Column("slots", Text, nullable=False),
)

# When each version of a declared schedule, or of a task's options, was first stored. The empty fingerprint stands for
# "no schedule".
declarations = Table(
    f"{PREFIX}declarations",
    metadata,
    Column("task_name", Name, primary_key=True),
    Column("namespace", Name, primary_key=True),
    Column("fingerprint", Name, primary_key=True),
    Column("first_stored", BigInteger, nullable=False),
)

# Live workers, and live processes that declare schedules.
processes = Table(
    f"{PREFIX}processes",
    metadata,
    Column("id", Name, primary_key=True),
    Column("namespace", Name, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("lease_until", BigInteger, nullable=False),
    Column("worker", Text),
    Column("declares", Text),
    # What keeps a worker from making progress.
    Column("problem", Text),
    # Of a process that claims jobs. `processes.signs_of_life` explains both.
    Column("lock_epoch", Text),
    Column("identity", Text),
    # When it last renewed a lease that had lapsed: the end of its latest outage.
    Column("back_at", BigInteger),
)

paused_queues = Table(
    f"{PREFIX}paused_queues",
    metadata,
    Column("namespace", Name, primary_key=True),
    Column("queue", Name, primary_key=True),
)

# The lock of each limit, and its recent starts or retries as JSON pairs of time and count.
rate_windows = Table(
    f"{PREFIX}rate_windows",
    metadata,
    Column("task_name", Name, primary_key=True),
    Column("namespace", Name, primary_key=True),
    Column("kind", Name, primary_key=True),
    Column("spent", Text, nullable=False),
    # While jobs wait on the rate: when it has room again.
    Column("frees_at", BigInteger),
    # When it will hold nothing that counts, and can go.
    Column("idle_at", BigInteger),
)
_is_spent = text("frees_at IS NOT NULL")
Index(
    f"{rate_windows.name}_frees_at",
    *rate_windows.c["namespace", "frees_at"],
    postgresql_where=_is_spent,
    sqlite_where=_is_spent,
)

# The jobs that ended in each minute, for the dashboard. Waits are in milliseconds.
tallies = Table(
    f"{PREFIX}tallies",
    metadata,
    Column("namespace", Name, primary_key=True),
    Column("minute", BigInteger, primary_key=True),
    Column("completed", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("total_wait", BigInteger, nullable=False),
    Column("longest_wait", BigInteger, nullable=False),
    # In the latest row: every job that ended up to this time is counted.
    Column("tallied_until", BigInteger, nullable=False),
)

# The jobs of each task that ended in each five minutes, by size of run time. Times are in microseconds.
task_tallies = Table(
    f"{PREFIX}task_tallies",
    metadata,
    Column("namespace", Name, primary_key=True),
    Column("period", BigInteger, primary_key=True),
    Column("task_name", Name, primary_key=True),
    Column("bucket", BigInteger, primary_key=True),
    Column("completed", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("total_time", BigInteger, nullable=False),
)


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """Keep the queue's tables out of an app's Alembic autogenerate: ``context.configure(include_name=...)``."""
    return not (type_ == "table" and name is not None and name.startswith(PREFIX))
