"""Letting claimed jobs past the limits of their partition and their task: all places together, or none."""

from bisect import bisect
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming import limits, lines, partitions
from litestar_queues.store.claiming.limits import Limiter
from litestar_queues.store.claiming.partitions import Gate
from litestar_queues.store.claiming.rates import save_windows
from litestar_queues.store.claiming.requests import Claim, WorkerSpec
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import get_states, rank

# A job that is asked for by id has no batch whose slots its partition could share.
_SHARE_OF_ONE = 10


@dataclass
class _Admission:
    """The limits that one claim meets, while their locks are held."""

    db: Connection
    gates: dict[str, Gate]
    limiters: dict[str, Limiter]
    share: int
    """How many jobs a partition gets in one turn."""
    heads: lines.Lines = field(default_factory=dict)
    blocked: dict[int, str] = field(default_factory=dict)

    @classmethod
    async def begin(cls, db: Connection, worker: WorkerSpec, taken: list[JobRow], slots: int | None) -> Self:
        gates = await partitions.lock(db, worker, taken)
        limited = [
            job for job in taken if job.limit_key == job.task_name or worker.tasks[job.task_name].restrict_starts
        ]
        limiters = await limits.lock(db, worker.tasks, limited)
        others = sum(not job.partition_key for job in taken)
        share = max(1, (slots - others) // max(len(gates), 1)) if slots else _SHARE_OF_ONE
        admission = cls(db, gates, limiters, share)
        await partitions.block_pending(db, worker, gates if slots else {})
        admission.heads = await lines.lock_lines(db, +admission.rooms())
        return admission

    def rooms(self) -> Counter[str]:
        """How many jobs of each line could start. An ordered partition goes by id, and not by its line."""
        in_turn = {key: gate for key, gate in self.gates.items() if not (gate.first_id or gate.waits_on_task)}
        rooms = {key: min(gate.limiter.room, self.share) for key, gate in in_turn.items()}
        return Counter(rooms | {key: each.room for key, each in self.limiters.items()})

    def obstacle(self, job: JobRow, *, jumps_line: bool = False) -> str | None:
        """Return the key of the limit that has no room for a job. Those that were in line before it go first."""

        def ahead(key: str, place: tuple[int, int, int]) -> int:
            return 0 if jumps_line else bisect(self.heads.get((key, job.queue), ()), place, key=rank)

        if (key := job.partition_key) and (gate := self.gates[key]):
            if min(gate.limiter.room, self.share) <= ahead(key, (-job.priority, job.due, job.id)):
                return key
            if gate.first_id not in (None, job.id) or (gate.waits_on_task and not jumps_line):
                return key
        limiter = self.limiters.get(job.task_name)
        return job.task_name if limiter and limiter.room <= ahead(job.task_name, rank(job)) else None

    def start(self, job: JobRow) -> None:
        if job.partition_key:
            self.gates[job.partition_key].limiter.start()
        if job.task_name in self.limiters:
            self.limiters[job.task_name].start()

    def drops(self, job: JobRow, key: str) -> bool:
        return key == job.task_name and self.limiters[key].drops(job)

    def block(self, job: JobRow, key: str) -> None:
        self.blocked[job.id] = key
        if job.partition_key and key == job.task_name:
            self.gates[job.partition_key].waits_on_task = True

    async def finish(self, claim: Claim) -> None:
        """Block jobs, with those that would only follow them, save the rates, and promote where there is room left."""
        db, full = self.db, set(self.blocked.values())
        crowded = {key: each.limits for key, each in self.limiters.items() if key in full and each.room <= 0}
        alike = [key for key, each in crowded.items() if not (each.drops_excess or each.partition)]
        await transitions.block(db, await limits.lock_pending(db, alike) | self.blocked)
        every = self.limiters | {key: gate.limiter for key, gate in self.gates.items()}
        rated = {key: each for key, each in every.items() if each.limits.rate_limit or each.window.frees_at}
        claim.rates_free_in = set(
            filter(None, (each.await_rate(has_blocked=key in full) for key, each in rated.items()))
        )
        await save_windows(db, "starts", (each.window for each in rated.values()))
        rooms = self.rooms()
        firsts = [gate.first_id for gate in self.gates.values() if gate.first_id and gate.limiter.room > 0]
        claim.more = await lines.promote(db, self.heads, rooms) | await transitions.give_turn(db, firsts)


async def admit(
    db: Connection, worker: WorkerSpec, taken: list[JobRow], claim: Claim, slots: int | None, jumps_line: bool
) -> None:
    """Take out of a claim those of these jobs that find no room. They are blocked, or refused as dropped."""
    admission = await _Admission.begin(db, worker, taken, slots)
    asking, gone = {job.id for job in claim.jobs}, set()
    for job in sorted((job for job in taken if job.id in asking), key=rank):
        if (key := admission.obstacle(job, jumps_line=jumps_line)) is None:
            admission.start(job)
            continue
        gone.add(job.id)
        if admission.drops(job, key):
            reason = f"Dropped: over the rate limit of {worker.tasks[key].rate_limit}."
            claim.refused.append(Outcome(job, OutcomeKind.CANCELLED, error=reason))
        else:
            admission.block(job, key)
    claim.jobs = [job for job in claim.jobs if job.id not in gone]
    await admission.finish(claim)


async def block_unless_room(db: Connection, worker: WorkerSpec, job: JobRow) -> Claim | None:
    """Block a waiting job that would find no room, and return the empty claim that it would have got."""
    if [each.fence for each in await get_states(db, [job.id], lock=True)] != [job.fence]:
        return Claim()
    admission = await _Admission.begin(db, worker, [job], None)
    key = admission.obstacle(job, jumps_line=True)
    if key is None or admission.drops(job, key):
        return None
    admission.block(job, key)
    await admission.finish(claim := Claim())
    return claim
