"""Schedule sync: a process stores the schedules and task options that its code declares, keeps a record of them
alive so that other versions see it, and compares again when other processes come and go.

Most starts change nothing. So once all of some code's definitions hold, a digest of them is stored, and each write of
a definition clears it. A start that finds its own digest there compares no further. Later comparisons are made in full.
With 10,000 schedules, the digest takes a start from 130 ms to 90.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import msgspec

from litestar_queues.errors import StoreError
from litestar_queues.store.db.database import Connection, Database, Work
from litestar_queues.store.processes import registry
from litestar_queues.store.processes.heartbeat import Heartbeat
from litestar_queues.store.processes.registry import ProcessRecord, Renewal
from litestar_queues.store.schedules import clock_repair, declarations, occurrences, precedence, task_options
from litestar_queues.store.schedules.declarations import Comparison
from litestar_queues.store.schedules.precedence import OverridePolicy
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.registry import TaskRegistry
from litestar_queues.times import micros
from litestar_queues.validation import MAX_BIG_INTEGER

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REPAIRED_AT_ONCE = 1000
_DEREGISTER_TIMEOUT = 1.0
# The digest is stored beside the options of tasks, under a name that no task can have.
_DIGEST = " digest"
# Seconds. A cloud instance may have a CPU only while it serves a request, so it renews seldom and for long.
CLOUD_RENEWAL, CLOUD_LEASE = 600.0, 1800.0


class Repaired(NamedTuple):
    changed: int
    problems: list[str]
    has_more: bool


class _Version:
    """What a process's tasks declare."""

    def __init__(self, tasks: Mapping[str, Task[..., Any]], alert: str | None, with_schedules: bool) -> None:
        self.tasks, self.with_schedules = tasks, with_schedules
        self.schedules = {name: task.declaration for name, task in tasks.items()} if with_schedules else {}
        self.options = {name: task.options_text for name, task in tasks.items()}
        self.options |= task_options.of_queue(alert) if tasks else {}
        self.fingerprints = declarations.fingerprints(self.schedules) | task_options.fingerprints(self.options)
        self.digest = hashlib.sha256(msgspec.json.encode(self.fingerprints, order="sorted")).hexdigest()


class ScheduleSync:
    """``heartbeat`` is ``None`` under a cloud back end, where no process can keep a short lease."""

    def __init__(
        self, database: Database, tasks: TaskRegistry, alert: Task[..., Any] | None, heartbeat: Heartbeat | None
    ) -> None:
        self._database = database
        self._tasks = tasks
        self._alert = alert.name if alert else None
        self._heartbeat = heartbeat
        self._id = uuid4().hex
        self._version: _Version | None = None
        self._aliases: dict[str, str] = {}
        self._overruled: set[str] = set()
        self._registered: ProcessRecord | None = None
        self._registered_at = 0.0
        self._declarers_seen: tuple[int, int] | None = None
        self._is_settled = False
        self._under_way = 0
        self._reacting: asyncio.Task[None] | None = None
        self._repaired_up_to = ""
        if heartbeat:
            heartbeat.observers.append(self._on_renewal)

    @property
    def maintenance_policy(self) -> OverridePolicy | None:
        """Where instances scale to zero, only maintenance runs show that a version is gone. A start-up does not."""
        return None if self._heartbeat else OverridePolicy.BY_VOTE

    async def declare(
        self, policy: OverridePolicy | None = None, *, with_jobs: bool = False, with_schedules: bool = True
    ) -> Comparison:
        """Store this code's schedules and task options where they hold, in a fixed number of statements.

        If nothing has changed, all that it writes is this process's own record. The first call, and one
        ``with_jobs``, also finds and restores the occurrences. Otherwise that is left to ``repair``.
        Until a call is ``with_schedules``, this process declares only the options.
        """
        self._under_way += 1
        try:
            return await self._declare(policy, with_jobs, with_schedules)
        finally:
            self._under_way -= 1

    async def _declare(self, policy: OverridePolicy | None, with_jobs: bool, with_schedules: bool) -> Comparison:
        database, tasks, ours = self._database, self._tasks.by_name, self._version
        with_schedules |= bool(ours and ours.with_schedules)
        if not ours or ours.tasks is not tasks or ours.with_schedules != with_schedules:
            ours = _Version(tasks, self._alert, with_schedules)
        is_new, self._version = ours is not self._version, ours
        is_start, with_jobs = is_new and bool(ours.schedules) and policy is None, with_jobs or is_new
        await self._register(ours)
        is_known_same = is_start and ours.digest == await database.read(task_options.get, _DIGEST)
        found = await database.read(
            declarations.compare, ours.schedules, is_known_same=is_known_same, with_jobs=with_jobs
        )
        other_options = [] if is_known_same else await database.read(task_options.find_unsettled, ours.options)
        # A task whose options are stored has been through this before.
        if unscheduled := [name for name in other_options if name in tasks and tasks[name].declaration is None]:
            await database.write_each(declarations.note_unscheduled, unscheduled)
        await self._adopt(found.aliases, ours)

        policy = policy or (OverridePolicy.UNOPPOSED if self._may_recover else OverridePolicy.NEVER)
        is_imposed = policy is OverridePolicy.IMPOSED
        if contested := ours.options if is_imposed else {name: ours.options[name] for name in other_options}:
            await self._store_options(contested, policy)
        if names := {*found.unsettled, *(found.stored if is_imposed else ())}:
            unsettled, definitions = len(found.unsettled), {name: ours.schedules[name] for name in names}
            problems = await self._redefine(lambda db: declarations.reconcile(db, definitions, policy))
            database.wake()
            found = await database.read(declarations.compare, ours.schedules, with_jobs=with_jobs)
            found.settled, found.problems = unsettled - len(found.unsettled), problems
        if is_start and not (is_known_same or found.unsettled or found.aliases):
            await database.write(_store_digest, ours)
        self._is_settled = not (found.unsettled or other_options)
        self._log_differences(found, is_new)
        return found

    async def repair(self) -> Repaired:
        """Mend a batch of schedules that are ahead of the clock, behind their task's options, or have no occurrence."""
        database = self._database
        ahead, has_outdated, vacant = await database.read(_find_damage, self._repaired_up_to)
        rewound = await database.write(clock_repair.rewind, ahead) if ahead else 0
        updated = await database.write(task_options.update_followers, _REPAIRED_AT_ONCE) if has_outdated else 0
        problems = await database.write(occurrences.repair, vacant) if vacant else []
        # Going on from the last name keeps schedules that cannot be repaired from crowding out the rest.
        self._repaired_up_to = vacant[-1] if len(vacant) == _REPAIRED_AT_ONCE else ""
        if repaired := rewound + updated + len(vacant) - len(problems):
            database.wake()
        has_more = (rewound > 0 and len(ahead) == _REPAIRED_AT_ONCE) or updated >= _REPAIRED_AT_ONCE
        return Repaired(repaired, problems, has_more or bool(self._repaired_up_to))

    async def leave(self) -> None:
        """Deregister under a cloud back end. If the store is out of reach, the lease ends by itself."""
        self.close()
        if self._registered and not self._heartbeat:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_DEREGISTER_TIMEOUT):
                    await self._database.write_each(registry.deregister, ids=[self._id])

    def close(self) -> None:
        self._version = None
        if self._reacting:
            self._reacting.cancel()

    @property
    def _may_recover(self) -> bool:
        """Whether this process has been in touch for long enough to take a silent one for gone."""
        return self._heartbeat is not None and self._heartbeat.grace.is_over

    def _log_differences(self, found: Comparison, is_new_code: bool) -> None:
        for name in sorted(found.overruled - self._overruled):
            logger.warning(
                "Newer code defines the schedule %r differently, and its definition holds. Outside a deploy, look for "
                "another app in this namespace.",
                name,
            )
        self._overruled = found.overruled
        for name in found.deleted if is_new_code else ():
            logger.warning("The declared schedule %r was deleted, and stays so until it is resumed or changed.", name)

    async def _redefine(self, reconcile: Work[T]) -> T:
        async def work(db: Connection) -> T:
            result = await reconcile(db)
            await task_options.put(db, _DIGEST, "")
            return result

        return await self._database.write(work)

    async def _store_options(self, options: dict[str, str], policy: OverridePolicy) -> None:
        if await self._redefine(lambda db: task_options.reconcile(db, options, policy)):
            # In the cloud each change is a call to Google, so maintenance does what would hold up a start.
            limit = MAX_BIG_INTEGER if self._heartbeat else _REPAIRED_AT_ONCE
            await self._database.write(task_options.update_followers, limit)
            self._database.wake()

    async def _adopt(self, aliases: dict[str, str], ours: _Version) -> None:
        """Declare definitions under the fingerprints that they are stored with, which is how others know them."""
        if aliases == self._aliases:
            return
        if aliases:
            rows = [(name, ours.fingerprints[name], theirs) for name, theirs in sorted(aliases.items())]
            await self._database.write_each(precedence.record_aliases, rows=rows)
        self._aliases = aliases
        await self._register(ours)

    async def _register(self, ours: _Version) -> None:
        declares = ours.fingerprints | self._aliases
        record = ProcessRecord(self._id, declares=declares)
        if self._heartbeat:
            await self._heartbeat.register(record)
        elif declares and (record != self._registered or time.time() - self._registered_at >= CLOUD_RENEWAL / 2):
            await self._database.write_each(registry.register, [record], micros(CLOUD_LEASE))
            self._registered, self._registered_at = record, time.time()
            if self._reacting is None:
                self._reacting = self._database.loop.create_task(self._keep_registered(), context=Context())

    async def _keep_registered(self) -> None:
        while True:
            await asyncio.sleep(CLOUD_RENEWAL)
            await self._declare_again()

    def _on_renewal(self, renewal: Renewal) -> None:
        if not self._may_recover:
            self._declarers_seen = None  # Others may have taken this process for gone.
        # A first declaration of many schedules outlasts a renewal, and would be made twice.
        is_idle = not self._under_way and (self._reacting is None or self._reacting.done())
        if is_idle and self._version and renewal.declarers != self._declarers_seen:
            self._reacting = self._database.loop.create_task(self._react(renewal), context=Context())

    async def _react(self, renewal: Renewal) -> None:
        could_recover = self._may_recover
        if await self._declare_again() and (could_recover or self._is_settled):
            self._declarers_seen = renewal.declarers

    async def _declare_again(self) -> bool:
        try:
            await self.declare(with_schedules=False)
        except StoreError as error:
            logger.warning("Schedules could not be checked; trying again. %s", error)
            return False
        return True


async def _store_digest(db: Connection, ours: _Version) -> None:
    await precedence.lock(db)  # No other version can write between the comparison and the digest.
    found = await declarations.compare(db, ours.schedules)
    if not (found.unsettled or await task_options.find_unsettled(db, ours.options)):
        await task_options.put(db, _DIGEST, ours.digest)


async def _find_damage(db: Connection, after: str) -> tuple[list[str], bool, list[str]]:
    return (
        await clock_repair.find_ahead(db, limit=_REPAIRED_AT_ONCE),
        any(await task_options.has_outdated_followers(db)),
        await occurrences.find_vacant(db, after=after, limit=_REPAIRED_AT_ONCE),
    )
