"""Each task's current job options, as the newest code sets them, and what follows them.

A registered schedule follows its task except in what ``using(...)`` set. A job that a process without the task
enqueued takes the options at once, or as soon as some process has stored them.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import Text, and_, select, text, true

from litestar_queues.jobs.options import JobTemplate, options_text
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import (
    NAMESPACE,
    Dialect,
    constant,
    in_namespace,
    old_statement,
    param,
    types_of,
)
from litestar_queues.store.db.tables import LACKS_OPTIONS, jobs, schedules, task_options
from litestar_queues.store.schedules import occurrences
from litestar_queues.store.schedules.occurrences import COLUMNS, EXISTS, ScheduleRow
from litestar_queues.store.schedules.precedence import OverridePolicy, Precedence
from litestar_queues.tasks.identity import template_text

# Options are declared beside schedules, under names that no task can have.
_PREFIX = " options of "
_FIELDS = ("task_name", "options", "outvoted")
_TAKEN_BY_JOBS = ("queue", "priority", "options", "expires_at", "result_ttl")


@dataclass
class _Stored:
    options: str
    outvoted: int = 0


def fingerprints(code: Mapping[str, str]) -> dict[str, str]:
    """Given the text of each task's options, return what a process declares of them."""
    return {_PREFIX + name: options for name, options in code.items()}


async def get(db: Connection, task_name: str) -> str | None:
    stored = (await _read(db, [task_name])).get(task_name)
    return stored.options if stored else None


async def find_unsettled(db: Connection, code: Mapping[str, str]) -> list[str]:
    """Return the tasks whose stored options are not this code's, or are being voted on."""
    stored = await _read(db, list(code)) if code else {}
    return [name for name, options in code.items() if stored.get(name) != _Stored(options)]


async def reconcile(db: Connection, code: Mapping[str, str], standing: OverridePolicy) -> bool:
    """Store those of the code's options that hold, and say whether any changed."""
    versions = await Precedence.lock(db, fingerprints(code), standing)
    stored, has_changed = await _read(db, list(code)), False
    for name, ours in code.items():
        theirs = stored.get(name)
        if theirs and theirs.options == ours:
            theirs.outvoted = 0
        elif theirs is None or versions.replaces(_PREFIX + name, theirs.options, theirs):
            stored[name], has_changed = _Stored(ours), True
    await db.fetch(_write, rows=[(name, each.options, each.outvoted) for name, each in stored.items()])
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
    for *row, options in await db.fetch(_lock_outdated_schedules, limit=limit):
        with suppress(msgspec.DecodeError):  # Its next occurrence reports a schedule that cannot be read.
            follow(schedule := ScheduleRow(*row), options)
            outdated.append(schedule)
    if outdated:
        await occurrences.save(db, outdated, await db.now())
    rows = []
    for job_id, due, has_started, marker, options in await db.fetch(_lock_jobs_that_lack_options, limit=limit):
        taken = JobTemplate.build("", msgspec.json.decode(options) | msgspec.json.decode(marker)["using"])
        expires_at = None if has_started or taken.expires is None else due + taken.expires
        rows.append((job_id, taken.queue, taken.priority, taken.options, expires_at, taken.result_ttl))
    if rows:
        await db.fetch(_give_jobs_options, rows=rows)
    return len(outdated) + len(rows)


async def has_outdated_followers(db: Connection) -> bool:
    return any((await db.fetch(_select_any_outdated))[0])


def lacking_options(template: JobTemplate, overrides: Mapping[str, Any]) -> JobTemplate:
    """Mark a job of a task whose options are not stored yet. Workers ignore the mark."""
    marked = {"using": overrides} | msgspec.json.decode(template.options or "{}")
    return template._replace(options=msgspec.json.encode(marked).decode())


async def _read(db: Connection, names: list[str]) -> dict[str, _Stored]:
    return {name: _Stored(options, outvoted) for name, options, outvoted in await db.fetch(_select, names=names)}


@old_statement
def _select(sql: Dialect) -> Any:
    is_named = sql.among(task_options.c.task_name, sql.values("names", Text))
    return select(*task_options.c[_FIELDS]).where(in_namespace(task_options), is_named)


@old_statement
def _write(sql: Dialect) -> Any:
    given = select(NAMESPACE, *sql.rows(**types_of(task_options, _FIELDS)).c).where(true())
    insert = sql.insert(task_options).from_select(["namespace", *_FIELDS], given)
    changes = {name: insert.excluded[name] for name in _FIELDS[1:]}
    return insert.on_conflict_do_update(index_elements=task_options.primary_key, set_=changes)


def _outdated_schedules() -> Any:
    is_its_task = and_(in_namespace(task_options), task_options.c.task_name == schedules.c.task_name)
    is_outdated = schedules.c.follows.is_distinct_from(schedules.c.fingerprint.concat(task_options.c.options))
    return select(*COLUMNS, task_options.c.options).where(EXISTS, ~schedules.c.declared, is_its_task, is_outdated)


def _jobs_that_lack_options() -> Any:
    its_options = select(task_options.c.options).where(
        in_namespace(task_options), task_options.c.task_name == jobs.c.task_name
    )
    marked = select(jobs.c.id, jobs.c.scheduled_at, jobs.c.started_at.is_not(None), jobs.c.options)
    waiting = marked.where(in_namespace(jobs), text(LACKS_OPTIONS), jobs.c.status != constant("running"))
    return waiting.add_columns(its_options.scalar_subquery()).where(its_options.exists())


@old_statement
def _select_any_outdated(sql: Dialect) -> Any:
    return select(_outdated_schedules().exists(), _jobs_that_lack_options().exists())


@old_statement
def _lock_outdated_schedules(sql: Dialect) -> Any:
    return _outdated_schedules().limit(param("limit")).with_for_update(of=schedules, skip_locked=True)


@old_statement
def _lock_jobs_that_lack_options(sql: Dialect) -> Any:
    return _jobs_that_lack_options().limit(param("limit")).with_for_update(skip_locked=True)


@old_statement
def _give_jobs_options(sql: Dialect) -> Any:
    return sql.update_rows(jobs, ["id"], _TAKEN_BY_JOBS).returning(sql.wake)
