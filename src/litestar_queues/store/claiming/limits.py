"""The limits of tasks and of partitions, across all workers. A claimed job takes all its places together, or none.

A job starts if fewer than ``max_concurrent`` are running, fewer than the ``rate_limit`` have started within its last
period, and those ahead of it in line leave room: see ``_Admission.obstacle``. Otherwise it is blocked in that limit's
line (see ``lines``), or dropped if ``on_excess`` says so and only the rate is spent.

A running job holds its places, so they are counted and can never be released twice. Claims and endings both take the
limit's lock, so no job is blocked just as the last holder ends. A task's lock is its rate's row. A partition's is no
row, so an idle partition leaves nothing behind.

A partition's whole backlog is blocked. Only its next job is pending, and that one joins the back of the order, which is
what makes partitions take turns.

A prefetch may take more jobs than a cap has places, and its worker runs them one after another: see ``worker.places``.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Unpack
from zlib import crc32

import msgspec
from sqlalchemy import BigInteger, Boolean, Text, func, null, select

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED, JobStatus
from litestar_queues.store.claiming import lines
from litestar_queues.store.claiming.rates import Window, lock_windows, save_windows
from litestar_queues.store.claiming.requests import Claim, ClaimRequest, WorkerParams, WorkerSpec, is_served
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import NAMESPACE, Dialect, as_filter, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.job_rows import (
    count_running_in,
    finds_any,
    get_states,
    has_status,
    in_play,
    next_in,
    rank,
)
from litestar_queues.store.workflows import undo_turns
from litestar_queues.times import SECOND

_UNLIMITED = 2**31
_RUNNING = JobStatus.RUNNING  # Every job is tested for it, and Python 3.11 is slow to look up a member.
_MOST_PROMOTED, _MOST_BLOCKED = 1000, 5000
# A job that is asked for by id has no batch whose slots its partition could share.
_SHARE_OF_ONE = 10
# Partitions share their locks, because PostgreSQL sets aside room for this many in each transaction.
_PARTITION_LOCKS = 64


async def admit(
    db: Connection,
    worker: WorkerSpec,
    taken: list[JobRow],
    claim: Claim,
    request: ClaimRequest | None,
    jumps_line: bool,
) -> None:
    """Take out of a claim those of these jobs that find no room. They are blocked, or refused as dropped."""
    admission = _Admission(db, worker)
    await admission.begin(taken, request)
    asking, gone = {job.id for job in claim.jobs}, set()
    for job in sorted(admission.start_unopposed(job for job in taken if job.id in asking), key=rank):
        if (key := admission.obstacle(job, jumps_line)) is None:
            admission.start(job)
            continue
        gone.add(job.id)
        if admission.drops(job, key):
            reason = f"Dropped: over the rate limit of {worker.tasks[key].rate_limit}."
            unstarted = msgspec.structs.replace(job, started_at=None)
            claim.refused.append(Outcome(unstarted, OutcomeKind.CANCELLED, error=reason))
        elif job.id in admission.awaited and key == job.partition_key:  # The line would put it back in order.
            claim.refused.append(Outcome(job, OutcomeKind.RELEASED, delay=SECOND))
        else:
            admission.block(job, key)
    claim.jobs = [job for job in claim.jobs if job.id not in gone]
    claim.has_turns = any(job.due_at for job in taken)
    await admission.finish(claim)


async def block_unless_room(db: Connection, worker: WorkerSpec, job: JobRow) -> Claim | None:
    """Block a queued job that would find no room, and return the empty claim that it would have got."""
    if [each.fence for each in await get_states(db, [job.id], lock=True)] != [job.fence]:
        return Claim()
    admission = _Admission(db, worker)
    await admission.begin([job], None)
    key = admission.obstacle(job, jumps_line=True)
    if key is None or admission.drops(job, key) or job.id in admission.awaited:
        return None
    admission.block(job, key)
    await admission.finish(claim := Claim())
    return claim


class FreedPlaces(transitions.Follower):
    """Promotes a job for each one under a limit that has stopped running or has left its line."""

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        of_partitions = Counter(job.partition_key for job in jobs if job.partition_key)
        of_tasks = Counter(job.task_name for job in jobs if job.limit_key == job.task_name)
        await _lock_partitions(self.db, of_partitions)
        windows = await lock_windows(self.db, "starts", of_tasks)
        freed = {key: count for key, count in of_tasks.items() if windows[key].frees_at is None} | of_partitions
        await lines.promote(self.db, await lines.first_jobs(self.db, freed, "blocked"), freed)

    async def make_way(self, were: Sequence[JobRow], jobs: Sequence[JobRow]) -> None:
        left = [
            was
            for was, job in zip(were, jobs, strict=True)
            if was.status != JobStatus.SCHEDULED or was.partition_key != job.partition_key
        ]
        keys = {job.task_name for job in left if job.limit_key == job.task_name}
        keys |= {job.partition_key for job in left if job.partition_key}
        await lines.promote_first(self.db, keys)
        if self.db.dialect.has_locks:  # Until this commits, a claim can still block a job behind these.
            await lines.remind(self.db, keys)


class _Limit(msgspec.Struct, gc=False):
    """What is left of one task's or partition's limits, while its lock is held."""

    limits: Limits
    places: int
    starts: int = _UNLIMITED
    window: Window | None = None
    first_id: int | None = None
    """Of an ordered partition: the job whose turn it is."""
    waits_on_task: bool = False
    """Of a partition: whether one of its jobs is in its task's line. One is enough: more would be more turns."""
    shared: int = 0
    """If the claim's jobs may share places: how many are not other workers'."""

    @property
    def room(self) -> int:
        return self.places if self.places < self.starts else self.starts

    def has_room_behind(self, ahead: int) -> bool:
        """Whether a job may be claimed while so many are ahead of it in the line."""
        return ahead < self.room or (self.shared > 0 and not ahead)

    def count_in(self, running: int, elsewhere: int) -> None:
        self.places -= running
        self.shared -= elsewhere

    def start(self) -> None:
        self.places -= 1
        if self.window and self.limits.rate_limit:
            self.starts -= 1
            self.window.spend(self.limits.rate_limit)


class _Admission:
    """The limits that one claim meets."""

    def __init__(self, db: Connection, worker: WorkerSpec) -> None:
        self._db, self._worker = db, worker
        self._partitions: dict[str, _Limit] = {}
        self._tasks: dict[str, _Limit] = {}
        self._heads: lines.Lines = {}
        self._blocked: dict[int, str] = {}
        self.awaited: set[int] = set()
        """Undo jobs that go first in an ordered partition, since the job whose turn it is would wait for them."""
        self._share = _SHARE_OF_ONE
        self._not_shared: set[str | None] | None = None

    async def begin(self, asking: list[JobRow], request: ClaimRequest | None) -> None:
        """Lock the limits of these jobs, which themselves do not count as running."""
        tasks, in_partitions = self._worker.tasks, [job for job in asking if job.partition_key]
        if request and (sharing := {*request.sharing, *request.untried}):
            apart = (job for job in asking if job.task_name not in sharing or (job.partition_key and job.limit_key))
            self._not_shared = {key for job in apart for key in (job.partition_key, job.limit_key)}
        ours = Counter(job.partition_key for job in in_partitions if job.status == _RUNNING)
        crowded = await self._open_partitions(in_partitions, ours)
        restricted = {name for name in {job.task_name for job in asking} if tasks[name].restrict_starts}
        of_tasks = [job for job in asking if job.task_name in restricted or job.limit_key == job.task_name]
        await self._open_tasks(of_tasks, request.untried if request else ())
        if request and in_partitions:
            # The jobs that a partition gets in one turn.
            self._share = max(1, (request.most - len(asking) + len(in_partitions)) // len(self._partitions))
            await self._block_pending([key for key, may_be_pending in crowded.items() if may_be_pending])
        rooms, unattended = self._rooms(), self._partitions.keys() - crowded.keys()
        rooms = {key: 1 for key, each in (self._partitions | self._tasks).items() if each.shared > 0} | rooms
        if request and request.is_prefetch and self._share == 1:
            # A job that was given its turn has none ahead of it, and a prefetched one is about to end. So its line is
            # left to its ending, which saves a fifth of the time. Its worker promotes the line if it turns out slow.
            # Under a mere cap the same holds for any job that is alone in play, since a line always has one that is.
            for job in in_partitions:
                key = job.partition_key
                if key in unattended and ours[key] == 1 and (job.due_at or self._partitions[key].shared):
                    rooms.pop(key, None)
        self._heads = await lines.first_jobs(self._db, rooms, unattended=unattended)

    def start_unopposed(self, asking: Iterable[JobRow]) -> list[JobRow]:
        """Start the jobs that may share places and have no line to wait in, and return the others."""
        limits, others = self._partitions | self._tasks, []
        for key, _ in self._heads:
            limits.pop(key, None)
        for job in asking:
            limit = limits.get(job.partition_key or job.task_name)
            if limit and limit.shared > 0 and not limit.waits_on_task:
                limit.places -= 1
            else:
                others.append(job)
        return others

    def obstacle(self, job: JobRow, jumps_line: bool) -> str | None:
        """Return the key of the limit that has no room for a job. Those that were in line before it go first."""
        heads = {} if jumps_line else self._heads
        if key := job.partition_key:
            limit = self._partitions[key]
            ahead = bisect(heads.get((key, job.queue), ()), (-job.priority, job.due, job.id), key=rank)
            is_next = limit.first_id in (None, job.id) and (jumps_line or not limit.waits_on_task)
            if not (is_next and limit.has_room_behind(ahead) and ahead < self._share):
                return key
        if (of_task := self._tasks.get(job.task_name)) is None:
            return None
        ahead = bisect(heads.get((job.task_name, job.queue), ()), rank(job), key=rank)
        return None if of_task.has_room_behind(ahead) and ahead < _MOST_PROMOTED else job.task_name

    def drops(self, job: JobRow, key: str) -> bool:
        limit = self._tasks.get(key)
        return bool(limit and limit.limits.drops_excess and limit.places > 0 >= limit.starts and not job.was_admitted)

    def start(self, job: JobRow) -> None:
        if job.partition_key:
            self._partitions[job.partition_key].start()
        if job.task_name in self._tasks:
            self._tasks[job.task_name].start()

    def block(self, job: JobRow, key: str) -> None:
        self._blocked[job.id] = key
        if job.partition_key and key == job.task_name:
            self._partitions[job.partition_key].waits_on_task = True

    async def finish(self, claim: Claim) -> None:
        """Block jobs, with those that would only follow them, save the rates, and promote where there is room left."""
        db, reached = self._db, set(self._blocked.values())
        full = {key: each.limits for key, each in self._tasks.items() if key in reached and each.room <= 0}
        if alike := [(key,) for key, each in full.items() if not (each.drops_excess or each.partition)]:
            self._blocked = dict(await _lock_pending_of_tasks(db, rows=alike)) | self._blocked
        await transitions.block(db, self._blocked)
        claim.places = self._share_places(claim.jobs)
        if lined := {key for key, _ in self._heads}:
            capped = (job for job in claim.jobs if job.task_name in self._worker.only_capped)
            claim.has_line = any((job.partition_key or job.task_name) in lined for job in capped)
        claim.rates_free_in = await self._save_rates(reached)
        firsts = [each.first_id for each in self._partitions.values() if each.first_id and each.room > 0]
        claim.more = await lines.promote(db, self._heads, self._rooms()) | await lines.promote_out_of_line(db, firsts)

    def _share_places(self, started: list[JobRow]) -> dict[int, int]:
        limits = self._partitions | self._tasks
        overfull = {key: each.shared for key, each in limits.items() if each.shared > 0 > each.places}
        places = {}
        for job in started if overfull else ():
            if ours := overfull.get(job.partition_key or job.task_name):
                places[job.id], job.prefetched = ours, True
        return places

    def _all_of(self, key: str, limits: Limits) -> _Limit:
        places = limits.max_concurrent or _UNLIMITED
        return _Limit(limits, places, shared=0 if self._not_shared is None or key in self._not_shared else places)

    def _rooms(self) -> dict[str, int]:
        """How many jobs of each line could start. An ordered partition goes by id, and not by its line."""
        in_turn = ((key, each) for key, each in self._partitions.items() if not (each.first_id or each.waits_on_task))
        rooms = {key: min(room, self._share) for key, each in in_turn if (room := each.room) > 0}
        return rooms | {key: min(each.room, _MOST_PROMOTED) for key, each in self._tasks.items() if each.room > 0}

    async def _open_partitions(self, asking: list[JobRow], ours: Counter[str | None]) -> dict[str, bool]:
        """Return the keys of those that may run other jobs than ``ours``, each with whether any is about to."""
        if not (one_of := {job.partition_key or "": job for job in asking}):
            return {}
        tasks = {name: self._worker.tasks[name] for name in {job.task_name for job in asking}}
        limits = {name: each.partition or Limits() for name, each in tasks.items()}
        self._partitions = {key: self._all_of(key, limits[job.task_name]) for key, job in one_of.items()}
        await _lock_partitions(self._db, one_of)
        await self._open_windows({key: each for key, each in self._partitions.items() if each.limits.rate_limit})
        is_ordered = any(each.ordered for each in limits.values())
        has_task_limit = any(each.restrict_starts for each in tasks.values())
        rows = [(key, job.id, ours[key]) for key, job in one_of.items()]
        crowded = await _select_crowded(self._db, is_ordered, has_task_limit, rows=rows, worker=self._worker.id)
        for key, running, elsewhere, first_id, in_task_line, _ in crowded:
            limit = self._partitions[key]
            limit.count_in(running - ours[key], elsewhere)
            limit.first_id, limit.waits_on_task = first_id if limit.limits.ordered else None, in_task_line is not None
        await self._let_undos_pass([job for job in asking if job.parent_id])
        return {key: bool(is_playing) for key, *_, is_playing in crowded}

    async def _let_undos_pass(self, asking: list[JobRow]) -> None:
        turns = [(job, self._partitions[job.partition_key or ""].first_id) for job in asking]
        for job, first_id in sorted(turns, key=lambda turn: -turn[0].id):
            if first_id and first_id != job.id and await undo_turns.is_awaited_by(self._db, job, first_id):
                self._partitions[job.partition_key or ""].first_id = await undo_turns.first_of_part(self._db, job)
                self.awaited.add(job.id)

    async def _open_tasks(self, asking: list[JobRow], untried: Collection[str]) -> None:
        if asking:
            self._tasks = {
                name: self._all_of(name, self._worker.tasks[name]) for name in {job.task_name for job in asking}
            }
            await self._open_windows(self._tasks)
            ours = Counter(job.task_name for job in asking if job.status == _RUNNING)
            rows = [(key,) for key in self._tasks]
            for key, running, elsewhere in await _count_running(self._db, rows=rows, worker=self._worker.id):
                limit = self._tasks[key]
                limit.count_in(running - ours[key], elsewhere)
                if key in untried and running > ours[key]:
                    limit.shared = 0

    async def _open_windows(self, limits: dict[str, _Limit]) -> None:
        for key, window in (await lock_windows(self._db, "starts", limits)).items():
            limits[key].window = window
            if rate := limits[key].limits.rate_limit:
                limits[key].starts = window.room(rate)

    async def _block_pending(self, keys: list[str]) -> None:
        """Send partitions' pending jobs to their lines. Those that this worker could not take are left to another."""
        if keys:
            served = self._worker.narrowed_to(self._worker.placers).params
            rows = [(key, self._partitions[key].limits.ordered) for key in keys]
            pending = await _lock_pending_of_partitions(self._db, rows=rows, **served)
            await transitions.block(self._db, {job_id: key for job_id, key, _ in pending})
            for _, key, limit_key in pending:
                # It may be the one that was seen in its task's line, promoted since. Then none is left there.
                self._partitions[key].waits_on_task &= limit_key is None

    async def _save_rates(self, reached: Collection[str]) -> set[int]:
        """Note when each spent rate has room again. Return how soon, for those that were not noted already."""
        changed, free_in = [], set()
        for key, limit in (self._partitions | self._tasks).items():
            if (window := limit.window) and ((rate := limit.limits.rate_limit) or window.frees_at):
                noted = window.frees_at
                is_awaited = limit.starts <= 0 and (key in reached or noted or not limit.limits.drops_excess)
                window.frees_at = window.next_room(rate) if rate and is_awaited else None
                changed.append(window)
                if window.frees_at and window.frees_at != noted:
                    free_in.add(window.frees_at - window.now)
        await save_windows(self._db, "starts", changed)
        return free_in


async def _lock_partitions(db: Connection, keys: Iterable[str]) -> None:
    if db.dialect.has_locks and (locks := {crc32(key.encode()) % _PARTITION_LOCKS for key in keys}):
        await _take_locks(db, locks=[f"partitions {each} " for each in sorted(locks)])


@statement()
def _take_locks(sql: Dialect, *, locks: list[str]) -> Any:
    names = sql.values(locks).subquery()
    return select(sql.lock(names.c.value.concat(NAMESPACE))).select_from(names)


@statement(tuple[str, int, int])
def _count_running(sql: Dialect, *, rows: list[tuple[str]], worker: str) -> Any:
    key = sql.rows(key=Text).c.key
    running = select(func.count()).where(has_status("running"), jobs.c.limit_key == key)
    return select(key, running.scalar_subquery(), running.where(jobs.c.worker_id != worker).scalar_subquery())


@statement(tuple[str, int, int, int | None, int | None, bool])
def _select_crowded(
    sql: Dialect, is_ordered: bool, has_task_limit: bool, *, rows: list[tuple[str, int, int]], worker: str
) -> Any:
    """Of many partitions, most have no job in play but those that ask. The indexes alone rule those out."""
    given, job = sql.rows(key=Text, id=BigInteger, ours=BigInteger), jobs.c
    key = given.c.key
    running = count_running_in(jobs, key), count_running_in(jobs, key, job.worker_id != worker)
    waiting = select(job.id).where(in_play(jobs, key, BLOCKED), as_filter(job.limit_key == job.task_name))
    first_id = next_in(sql, jobs, key) if is_ordered else null()
    shown = select(key, *running, first_id, waiting.limit(1).scalar_subquery() if has_task_limit else null())
    others = select(job.id).where(as_filter(job.id != given.c.id))
    playing = others.where(in_play(jobs, key, BLOCKED, up_to="running")).order_by(job.status)
    shown = shown.add_columns(finds_any(playing))
    return shown if is_ordered else shown.where((running[0] > given.c.ours) | finds_any(playing))


@statement(tuple[int, str])
def _lock_pending_of_tasks(sql: Dialect, *, rows: list[tuple[str]]) -> Any:
    given, job = sql.rows(task_name=Text), jobs.alias("job")
    pending = select(job.c.id).where(has_status("pending", job), job.c.task_name == given.c.task_name)
    first = pending.order_by(job.c.queue).limit(_MOST_BLOCKED).with_for_update(skip_locked=True)
    return job_rows.for_each(sql, given, first, select(jobs.c.id, given.c.task_name))


@statement(tuple[int, str, str | None])
def _lock_pending_of_partitions(sql: Dialect, *, rows: list[tuple[str, bool]], **worker: Unpack[WorkerParams]) -> Any:
    given, job = sql.rows(key=Text, is_ordered=Boolean), jobs.alias("job")
    pending = select(job.c.id).where(in_play(job, given.c.key, "pending"), is_served(sql, job))
    # Only its own claim shows whether a job is part of an undo that goes first.
    pending = pending.where(as_filter(job.c.parent_id.is_(None) | ~given.c.is_ordered))
    first = pending.limit(_MOST_BLOCKED).with_for_update(skip_locked=True)
    return job_rows.for_each(sql, given, first, select(jobs.c.id, given.c.key, jobs.c.limit_key))
