"""Each task's current job options, as the newest code sets them, and what follows them.

A registered schedule follows its task except in what ``using(...)`` set. A job that a process without the task
enqueued takes the options at once, or as soon as some process has stored them.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import and_, select, text

from litestar_queues.jobs.options import JobTemplate, options_text
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import (
    Dialect,
    constant,
    in_namespace,
    or_replacing,
    statement,
)
from litestar_queues.store.db.tables import LACKS_OPTIONS, jobs, schedules, task_options
from litestar_queues.store.schedules import occurrences, precedence
from litestar_queues.store.schedules.precedence import OverridePolicy, Precedence
from litestar_queues.store.schedules.schedule_rows import COLUMNS, EXISTS, ScheduleRow
from litestar_queues.tasks.identity import template_text

# Options are declared beside schedules, under names that no task can have.
_PREFIX = " options of "
QUEUE = " queue"
"""The queue's own options are stored as a task's are, under a name that no task can have."""
_FIELDS = ("task_name", "options", "rollback_votes")
_TAKEN_BY_JOBS = ("queue", "priority", "options", "expires_at", "result_ttl")


class _Stored(msgspec.Struct, gc=False):
    task_name: str
    options: str
    rollback_votes: int = 0


class _JobLackingOptions(NamedTuple):
    id: int
    scheduled_at: int
    has_started: bool
    mark: str
    options_of_task: str


def fingerprints(code: Mapping[str, str]) -> dict[str, str]:
    """Given the text of each task's options, return what a process declares of them."""
    return {_PREFIX + name: options for name, options in code.items()}


def of_queue(alert: str | None) -> dict[str, str]:
    """Return the queue's options, which tell processes that lack the setting which task takes alerts."""
    return {QUEUE: options_text({"on_failure": alert} if alert else {})}


async def get(db: Connection, task_name: str) -> str | None:
    return (await get_many(db, [task_name])).get(task_name)


async def get_many(db: Connection, task_names: list[str]) -> dict[str, str]:
    """Return the text of those tasks' options that are stored."""
    return {each.task_name: each.options for each in await _select(db, names=task_names)}


async def put(db: Connection, name: str, text: str) -> None:
    await _write(db, rows=[(name, text, 0)])


async def find_unsettled(db: Connection, code: Mapping[str, str]) -> list[str]:
    """Return the tasks whose stored options are not this code's, or are being voted on."""
    stored = await _select(db, names=list(code)) if code else []
    settled = {each.task_name for each in stored if each == _Stored(each.task_name, code[each.task_name])}
    return [name for name in code if name not in settled]


async def reconcile(db: Connection, code: Mapping[str, str], policy: OverridePolicy) -> bool:
    """Store those of the code's options that hold, and say whether any changed."""
    if QUEUE in code:  # Having no alert is the oldest version, so it never displaces one that is still declared.
        await precedence.lock(db)
        await precedence.record(db, False, rows=list(fingerprints(of_queue(None)).items()))
    versions = await Precedence.begin(db, fingerprints(code), policy)
    stored, has_changed = {each.task_name: each for each in await _select(db, names=list(code))}, False
    for name, ours in code.items():
        theirs = stored.get(name)
        if theirs and theirs.options == ours:
            theirs.rollback_votes = 0
        elif theirs is None or versions.replaces(_PREFIX + name, theirs.options, theirs):
            stored[name], has_changed = _Stored(name, ours), True
    await _write(db, rows=list(map(msgspec.structs.astuple, stored.values())))
    return has_changed


def follow(schedule: ScheduleRow, options: str, overrides: str | None = None) -> None:
    """Give a registered schedule its task's options, under those that its registration set."""
    template, of_task = msgspec.json.decode(schedule.template, type=JobTemplate), msgspec.json.decode(options)
    if overrides is None and (schedule.follows or "").startswith(schedule.fingerprint):
        overrides = schedule.overrides
    if overrides is None:
        # A release that kept no overrides registered it. Whatever differs from the task may have been set on purpose.
        usual = template.with_options(of_task).job_options()
        overrides = options_text(dict(template.job_options().items() - usual.items()))
    schedule.template = template_text(template.with_options(of_task | msgspec.json.decode(overrides)))
    schedule.overrides, schedule.follows = overrides, schedule.fingerprint + options


async def update_followers(db: Connection, limit: int) -> int:
    """Bring up to ``limit`` schedules, and as many jobs, into line with their tasks' options. Return how many."""
    outdated = []
    for schedule, options in await _lock_outdated_schedules(db, limit=limit):
        with suppress(msgspec.DecodeError):  # Its next occurrence reports a schedule that cannot be read.
            follow(schedule, options)
            outdated.append(schedule)
    if outdated:
        await occurrences.save(db, outdated, await db.now())
    rows: list[tuple[object, ...]] = []
    for job in await _lock_jobs_that_lack_options(db, limit=limit):
        taken = JobTemplate.build("", msgspec.json.decode(job.options_of_task) | msgspec.json.decode(job.mark)["using"])
        expires_at = None if job.has_started or taken.expires is None else job.scheduled_at + taken.expires
        rows.append((job.id, taken.queue, taken.priority, taken.options, expires_at, taken.result_ttl))
    if rows:
        await _give_jobs_options(db, rows=rows)
    return len(outdated) + len(rows)


def lacking_options(template: JobTemplate, overrides: Mapping[str, Any]) -> JobTemplate:
    """Mark a job of a task whose options are not stored yet. Workers ignore the mark."""
    marked = {"using": overrides} | msgspec.json.decode(template.options or "{}")
    return template._replace(options=msgspec.json.encode(marked).decode())


@statement(_Stored)
def _select(sql: Dialect, *, names: list[str]) -> Any:
    is_named = sql.among(task_options.c.task_name, sql.values(names))
    return select(*task_options.c[_FIELDS]).where(in_namespace(task_options), is_named)


@statement()
def _write(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    return or_replacing(sql.insert_rows(task_options, _FIELDS), *_FIELDS[1:])


def _outdated_schedules() -> Any:
    is_its_task = and_(in_namespace(task_options), task_options.c.task_name == schedules.c.task_name)
    is_outdated = schedules.c.follows.is_distinct_from(schedules.c.fingerprint.concat(task_options.c.options))
    return select(task_options.c.options, *COLUMNS).where(EXISTS, ~schedules.c.declared, is_its_task, is_outdated)


def _jobs_that_lack_options() -> Any:
    its_options = select(task_options.c.options).where(
        in_namespace(task_options), task_options.c.task_name == jobs.c.task_name
    )
    marked = select(jobs.c.id, jobs.c.scheduled_at, jobs.c.started_at.is_not(None), jobs.c.options)
    waiting = marked.where(in_namespace(jobs), text(LACKS_OPTIONS), jobs.c.status != constant("running"))
    return waiting.add_columns(its_options.scalar_subquery()).where(its_options.exists())


@statement(bool)
def has_outdated_followers(sql: Dialect) -> Any:
    return select(_outdated_schedules().exists() | _jobs_that_lack_options().exists())


def _with_options(options: str, *columns: Any) -> tuple[ScheduleRow, str]:
    return ScheduleRow(*columns), options


@statement(_with_options)
def _lock_outdated_schedules(sql: Dialect, *, limit: int) -> Any:
    return _outdated_schedules().limit(limit).with_for_update(of=schedules, skip_locked=True)


@statement(_JobLackingOptions)
def _lock_jobs_that_lack_options(sql: Dialect, *, limit: int) -> Any:
    return _jobs_that_lack_options().limit(limit).with_for_update(skip_locked=True)


@statement()
def _give_jobs_options(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    return sql.waking(sql.update_rows(jobs, ["id"], _TAKEN_BY_JOBS))
