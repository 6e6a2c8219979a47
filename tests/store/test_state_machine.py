"""The store against a small model, under any order of enqueues, claims, endings, controls, deploys and time.

The model's clock counts whole hours. A moment is an hour and a serial number, which orders the moments of one hour.
It does not say which partition has the next turn, only which jobs may start and that none of those is left behind.
"""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime
from inspect import signature
from itertools import count, product
from uuid import uuid4

import pytest
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from litestar_queues import Partition, QueueConfig, QueueService, task
from litestar_queues.jobs.outcomes import Outcome, OutcomeBatch, OutcomeKind
from litestar_queues.store.claiming import claims
from litestar_queues.store.claiming.requests import ClaimRequest, WorkerSpec
from litestar_queues.store.jobs import commands
from litestar_queues.store.jobs.transitions import store_outcomes
from tests.support.seeded import seeded

HOUR = 3600
CAP = 2
MAX_WAIT = 2
TASK_CAPS = {"capped": CAP, "twice_capped": CAP}
PARTITIONS = {
    "partitioned": Partition("customer", max_concurrent=CAP, group="shared"),
    "grouped": Partition("customer", max_concurrent=CAP, group="shared"),
    "twice_capped": Partition("customer", max_concurrent=1),
    "ordered": Partition("customer", ordered=True),
}
SCHEDULED = "scheduled:tick"
ACTIVE = ("waiting", "running")
ACTIONS = [
    *4 * ["claim", "end"],
    *2 * ["enqueue", "let_time_pass"],
    *("cancel", "retry", "deploy", "end_as_a_former_owner", "pause_or_resume_a_queue", "pause_or_resume_the_schedule"),
]
# A run keeps to one mix of tasks, so that their jobs meet often.
MIXES = [
    [["plain"], ["capped"], ["capped", "plain", "capped"]],
    [["plain"], ["partitioned"], ["partitioned", "grouped", "partitioned"]],
    [["plain"], ["ordered"], 3 * ["ordered"]],
    [["plain"], ["twice_capped"], 3 * ["twice_capped"]],
]
ARGUMENTS = {
    "interval": [1, 1, 3, 3, None],
    "skips": [False, True],
    "hours": [1, 2, 7],
    "customer": [1, 1, 2, 3],
    "debounce": [None, None, 0, 1],
    "key": [None, None, "a", "b"],
    "queue": ["other", "other", "other", "default"],
    "priority": [-1, 0, 0, 1],
    "delay": [0, 0, 2],
    "most": [1, 2, 4],
    "by_lane": [True, False],
    "pick": range(20),
    "verdict": ["completed", "completed", "failed", "retry", "released", "lost"],
}


@dataclass(eq=False)
class Job:
    task: str
    due: tuple[int, int]
    key: str | None = None
    queue: str = "default"
    priority: int = 0
    state: str = "waiting"
    retries: int = 0
    has_been_tried: bool = False
    is_cancelled: bool = False
    is_withdrawn: bool = False
    slot: tuple[int, int] | None = None
    interval: int | None = None
    id: int = 0
    args: tuple[int, ...] = ()
    """The customer, and the number of the request."""
    created: tuple[int, int] | None = None
    waits_since: tuple[int, int] | None = None
    """From when ``max_wait`` counts."""
    has_started: bool = False
    is_debounced: bool = False

    @property
    def flow(self):
        return "" if self.task == "tick" else self.queue

    @property
    def partition(self):
        return self.task in PARTITIONS and (PARTITIONS[self.task].group or self.task, self.args[0])

    @property
    def rank(self):
        return -self.priority, self.due


@dataclass
class Model:
    hour: int = 0
    serial: count = field(default_factory=count)
    jobs: list[Job] = field(default_factory=list)
    paused_queues: set[str] = field(default_factory=set)
    interval: int | None = None
    slot: tuple[int, int] | None = None
    is_paused: bool = False
    last_interval: int | None = None
    displaced: dict[int, tuple[int, int]] = field(default_factory=dict)
    rests_on_a_spent_slot: bool = False

    def later(self, hours=0):
        return self.hour + hours, next(self.serial)

    def holders(self, task, key):
        return [job for job in self.jobs if key and (job.task, job.key) == (task, key) and job.state in ACTIVE]

    def newest_due(self, slot, interval):
        return slot[0] + max(0, self.hour - slot[0]) // interval * interval, slot[1]

    def enqueue(self, new, debounce):
        """Return the job that serves a request."""
        *_, last = None, *self.holders(new.task, new.key)
        if not last or (last.state == "running" and (debounce is not None or last.is_cancelled)):
            self.jobs.append(new)
            new.is_debounced = debounce is not None
            return new
        if debounce is not None:
            hour, serial = last.waits_since = new.created if last.has_started else last.waits_since
            last.due = min(new.due, (hour + MAX_WAIT, serial))
            last.args, last.queue, last.priority, last.retries = new.args, new.queue, new.priority, 0
            last.has_started, last.is_debounced = False, True
        return last

    def is_outdated(self, job):
        """Whether it waits, ahead of a debounced job of its key that is due."""
        holders = self.holders(job.task, job.key)
        later = holders[holders.index(job) + 1 :] if job in holders else []
        due = [each for each in later if each in self.due and each.queue not in self.paused_queues]
        return job.state == "waiting" and any(each.is_debounced for each in due)

    def would_repeat_its_slot(self, job):
        is_taken = any(each.slot == job.slot and each.state in (*ACTIVE, "completed") for each in self.jobs)
        return job.slot and (is_taken or (job.is_withdrawn and job.slot[0] > self.hour))

    def can_start(self, job):
        if job not in self.due or job.queue in self.paused_queues:
            return False
        if job.key and self.holders(job.task, job.key)[0] is not job:
            return False
        if partition := PARTITIONS.get(job.task):
            active = [each for each in self.jobs if each.partition == job.partition and each.state in ACTIVE]
            is_full = sum(each.state == "running" for each in active) >= (partition.max_concurrent or 1)
            if is_full or (partition.ordered and active[0] is not job):
                return False
        return sum(each.task == job.task for each in self.running) != TASK_CAPS.get(job.task)

    @property
    def due(self):
        return [job for job in self.jobs if job.state == "waiting" and job.due[0] <= self.hour]

    @property
    def startable(self):
        return [job for job in self.jobs if self.can_start(job)]

    def start(self, job):
        assert self.can_start(job)
        job.state = "running"
        if job.key == SCHEDULED and not job.has_been_tried and job.slot != self.newest_due(job.slot, job.interval):
            job.slot = job.due = self.newest_due(job.slot, job.interval)

    @property
    def running(self):
        return [job for job in self.jobs if job.state == "running"]

    def end(self, job, state):
        job.state = state
        if job.key != SCHEDULED:
            return
        self.displaced = {}
        if job.slot >= self.slot:
            self.slot = job.slot[0] + self.last_interval, job.slot[1]
            self.rests_on_a_spent_slot = self.is_paused or not self.interval

    def redefine(self, interval):
        if interval and interval != self.interval:
            now, slot = self.later(), self.later(interval)
            if self.displaced and self.interval:
                since = self.slot if self.slot <= now else min(now, (self.slot[0] - self.interval, self.slot[1]))
                slot = max(now, (since[0] + interval, since[1]))
            if self.slot and not self.rests_on_a_spent_slot:
                self.displaced[self.last_interval] = self.slot
            if (own := self.displaced.pop(interval, None)) and own[0] + interval > self.hour:
                slot = own
            self.slot, self.last_interval, self.rests_on_a_spent_slot = slot, interval, False
        self.interval = interval

    def keep_the_invariant(self):
        is_enabled = self.interval and not self.is_paused
        for job in self.holders("tick", SCHEDULED):
            if job.state == "waiting" and not (is_enabled and job.interval == self.interval):
                job.state, job.is_withdrawn = "cancelled", True
        if is_enabled and not self.holders("tick", SCHEDULED):
            self.slot, self.rests_on_a_spent_slot = self.newest_due(self.slot, self.interval), False
            self.jobs.append(Job("tick", self.slot, SCHEDULED, slot=self.slot, interval=self.interval))


def nothing(customer=0, request=0): ...


class Machine(RuleBasedStateMachine):
    def __init__(self, url, run, mix):
        super().__init__()
        self.url, self.run, self.namespace = url, run, uuid4().hex
        self.model, self.service, self.turns = Model(), None, {}
        self.arguments = ARGUMENTS | {"names": mix}
        self.held, self.spent, self.began = [], [], datetime.now(UTC)

    def teardown(self):
        if self.service:
            self.run(self.service.__aexit__())

    @initialize(random=st.randoms(use_true_random=True))
    def start(self, random):
        self.random = random
        self.deploy(random.choice(ARGUMENTS["interval"]))

    # One rule and even draws: with Hypothesis's own choice of rules, hardly a run saw an occurrence through.
    @rule()
    def step(self):
        action = self.random.choice(ACTIONS)
        needs = {
            "end": self.held,
            "end_as_a_former_owner": self.spent,
            "pause_or_resume_the_schedule": self.model.interval,
        }
        needs |= {"cancel": self.model.jobs, "retry": self.model.jobs}
        act = getattr(self, action if needs.get(action, True) else "enqueue")
        arguments = {name: self.random.choice(self.arguments[name]) for name in signature(act).parameters}
        note(f"{act.__name__}({arguments})")
        act(**arguments)

    def deploy(self, interval):
        self.teardown()
        tasks = [
            task(name, max_concurrent=TASK_CAPS.get(name), partition=PARTITIONS.get(name))(nothing)
            for name in {"plain", *TASK_CAPS, *PARTITIONS}
        ]
        tasks.append(task("tick", interval=interval and interval * HOUR)(nothing))
        self.service = QueueService(QueueConfig(queue_backend=self.url, namespace=self.namespace, tasks=tasks))
        self.run(self.service.__aenter__())
        self.let_time_pass(0)
        self.run(self.service.initialize_schedules())
        self.model.redefine(interval)

    def let_time_pass(self, hours):
        self.model.hour += hours
        self.service.store.database.scope.clock_offset = self.model.hour * HOUR * 10**6

    def enqueue(self, names, customer, key, debounce, queue, priority, delay):
        model, debounce = self.model, debounce if key else None
        when = {"delay": delay * HOUR}
        if debounce is not None:
            when, delay = {"debounce": debounce * HOUR, "max_wait": MAX_WAIT * HOUR}, debounce
        for name in names:
            args, now = (customer, next(model.serial)), model.later()
            call = self.service.tasks.resolve(name).using(key=key, queue=queue, priority=priority, **when)
            stored = self.run(self.service.enqueue(call, *args))
            new = Job(name, model.later(delay), key, queue, priority, id=stored.id, args=args)
            new.created = new.waits_since = now
            serving = model.enqueue(new, debounce)
            assert (stored.id, stored.created) == (serving.id, serving is new)

    def claim(self, most, by_lane, skips):
        limits = {name: each.limits for name, each in self.service.tasks.by_name.items()}
        claimant, taken = WorkerSpec("worker", limits, None, 10**15), []
        by_id, ranks = {job.id: job for job in self.model.jobs}, {job: job.rank for job in self.model.jobs}
        while len(taken) < most:
            demand = ClaimRequest(most - len(taken), most - len(taken), self.turns, by_lane, promote=True)
            demand = demand._replace(may_skip_promotion=skips and not by_lane)
            turns = dict(self.turns)
            claim = self.run(self.service.store.database.write(claims.claim_next, claimant, demand))
            for outcome in claim.refused:
                assert self.model.is_outdated(by_id[outcome.job.id])
                self.model.end(by_id[outcome.job.id], "cancelled")
            for row in claim.jobs:
                self.model.start(job := by_id[row.id])
                self.held.append((job, row))
                taken.append(job)
            if claim.jobs and not (by_lane or claim.refused):
                self.check_turns([by_id[row.id] for row in claim.jobs], turns, demand.most)
            if claim.refused:
                self.run(self.service.store.database.write(store_outcomes, OutcomeBatch([], claim.refused)))
                return
            if not claim.more:
                assert not any(self.model.is_outdated(job) for job in self.model.jobs if job.task == "plain")
                break
        left = self.model.startable
        assert len(taken) == most or not left
        for job, other in product(taken, left):
            if not other.partition:
                assert job.priority >= other.priority
            if job.flow == other.flow and other.partition in (False, job.partition):
                assert ranks[job] < other.rank

    def check_turns(self, taken, turns, most):
        """In a claim's highest priority, the flows past the one that had the last turn come first."""
        top = max(job.priority for job in taken)

        def turn(job):
            return top in turns and job.flow <= turns[top], job.flow

        if all(job.priority <= top for job in self.model.due):
            last = max(turn(job) for job in taken if job.priority == top)
            unlimited = [job for job in self.model.startable if job.task in ("plain", "tick")]
            assert all(turn(job) >= last for job in unlimited if job.priority == top)
        if most == 1:
            assert self.turns[top] == taken[0].flow

    def end(self, pick, verdict):
        job, row = self.held.pop(pick % len(self.held))
        self.store(row, verdict)
        self.spent.append(row)
        if verdict in ("completed", "failed") or job.is_cancelled:
            self.model.end(job, verdict if verdict in ("completed", "failed") else "cancelled")
            return
        job.state, job.has_been_tried = "waiting", job.has_been_tried or verdict != "released"
        if verdict == "retry":
            job.due, job.retries = self.model.later(1), job.retries + 1

    def end_as_a_former_owner(self, pick, verdict):
        self.store(self.spent[pick % len(self.spent)], verdict)

    def store(self, row, verdict):
        endings = OutcomeBatch([], [])
        endings.add(Outcome(row, OutcomeKind(verdict), delay=HOUR * 10**6 if verdict == "retry" else 0))
        self.run(self.service.store.database.write(store_outcomes, endings))

    def cancel(self, pick):
        job = self.model.jobs[-1 - pick % len(self.model.jobs)]
        # `cancel_job` would wait for the attempt to stop.
        assert bool(self.run(self.service.store.database.write(commands.cancel, [job.id]))) == (job.state in ACTIVE)
        job.is_cancelled = job.state == "running"
        if job.state == "waiting":
            self.model.end(job, "cancelled")

    def retry(self, pick):
        job = self.model.jobs[pick % len(self.model.jobs)]
        answer = self.run(self.service.retry_job(job.id))
        if job.state not in ("failed", "cancelled") or self.model.would_repeat_its_slot(job):
            assert answer is None
        elif job.key != SCHEDULED and (holders := self.model.holders(job.task, job.key)):
            assert answer.id in [each.id for each in holders]
        else:
            job.state, job.due, job.retries, job.is_cancelled = "waiting", self.model.later(), 0, False
            job.is_debounced = job.is_withdrawn = False
            job.key, job.waits_since = None if job.key == SCHEDULED else job.key, job.created

    def pause_or_resume_a_queue(self, queue):
        toggle = self.service.resume_queue if queue in self.model.paused_queues else self.service.pause_queue
        assert self.run(toggle(queue))
        self.model.paused_queues ^= {queue}

    def pause_or_resume_the_schedule(self):
        model = self.model
        assert self.run((self.service.resume_schedule if model.is_paused else self.service.pause_schedule)("tick"))
        while model.is_paused and model.slot[0] <= model.hour:
            model.slot = model.slot[0] + model.interval, model.slot[1]
        model.rests_on_a_spent_slot &= not model.is_paused
        model.is_paused = not model.is_paused

    @invariant()
    def the_store_holds_what_the_model_does(self):
        model = self.model
        model.keep_the_invariant()
        stored = self.run(self.service.list_jobs(limit=1000)).items[::-1]
        waiting = {True: "pending", False: "scheduled"}
        assert [(each.task_name, each.key, each.status, each.retry_count) for each in stored] == [
            (job.task, job.key, waiting[job.due[0] <= model.hour] if job.state == "waiting" else job.state, job.retries)
            for job in model.jobs
        ]
        for job, record in zip(model.jobs, stored, strict=True):
            assert round((record.scheduled_at - self.began).total_seconds() / HOUR) == job.due[0]
            assert tuple(record.args) == job.args
            job.id, job.has_started = record.id, record.started_at is not None


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: mix[1][0])
def test_the_store_behaves_as_the_model(url, mix):
    with asyncio.Runner() as loop:
        run_state_machine_as_test(lambda: Machine(url, loop.run, mix), settings=seeded(3, stateful_step_count=120))
