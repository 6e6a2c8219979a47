"""The store against a small model, under any order of enqueues, claims, endings, controls, deploys and time.

The model's clock counts whole hours. A moment is an hour and a serial number, which orders the moments of one hour.
"""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime
from inspect import signature
from itertools import count
from uuid import uuid4

from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from litestar_queues import QueueConfig, QueueService, task
from litestar_queues.jobs.outcomes import Outcome, OutcomeBatch, OutcomeKind
from litestar_queues.store.claiming import claims
from litestar_queues.store.claiming.requests import ClaimRequest, WorkerSpec
from litestar_queues.store.jobs import commands
from litestar_queues.store.jobs.transitions import store_outcomes
from tests.support.seeded import seeded

HOUR = 3600
CAP = 2
SCHEDULED = "scheduled:tick"
ACTIVE = ("waiting", "running")
ACTIONS = [
    *4 * ["claim", "end"],
    *2 * ["enqueue", "let_time_pass"],
    *("cancel", "retry", "deploy", "end_as_a_former_owner", "pause_or_resume_a_queue", "pause_or_resume_the_schedule"),
]
ARGUMENTS = {
    "interval": [1, 1, 3, 3, None],
    "hours": [1, 2, 7],
    "names": [["plain"], ["capped"], ["capped", "plain", "capped"]],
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
    slot: tuple[int, int] | None = None
    interval: int | None = None
    id: int = 0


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

    def holder(self, key):
        return next((job for job in self.jobs if key and job.key == key and job.state in ACTIVE), None)

    def newest_due(self, slot, interval):
        return slot[0] + max(0, self.hour - slot[0]) // interval * interval, slot[1]

    def claim(self, most):
        due = [job for job in self.jobs if job.state == "waiting" and job.due[0] <= self.hour]
        taken = []
        for job in sorted(due, key=lambda job: (-job.priority, job.due)):
            is_full = job.task == "capped" and sum(each.task == "capped" for each in self.running) == CAP
            if len(taken) < most and job.queue not in self.paused_queues and not is_full:
                taken.append(job)
                job.state = "running"
                if (
                    job.key == SCHEDULED
                    and not job.has_been_tried
                    and job.slot != self.newest_due(job.slot, job.interval)
                ):
                    job.slot = job.due = self.newest_due(job.slot, job.interval)
        return taken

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
        is_enabled, job = self.interval and not self.is_paused, self.holder(SCHEDULED)
        if job and job.state == "waiting" and not (is_enabled and job.interval == self.interval):
            job.state = "cancelled"
        if is_enabled and not self.holder(SCHEDULED):
            self.slot, self.rests_on_a_spent_slot = self.newest_due(self.slot, self.interval), False
            self.jobs.append(Job("tick", self.slot, SCHEDULED, slot=self.slot, interval=self.interval))


def nothing(): ...


class Machine(RuleBasedStateMachine):
    def __init__(self, url, run):
        super().__init__()
        self.url, self.run, self.namespace = url, run, uuid4().hex
        self.model, self.service = Model(), None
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
        arguments = {name: self.random.choice(ARGUMENTS[name]) for name in signature(act).parameters}
        note(f"{act.__name__}({arguments})")
        act(**arguments)

    def deploy(self, interval):
        self.teardown()
        tasks = [
            task("plain")(nothing),
            task("capped", max_concurrent=CAP)(nothing),
            task("tick", interval=interval and interval * HOUR)(nothing),
        ]
        self.service = QueueService(QueueConfig(queue_backend=self.url, namespace=self.namespace, tasks=tasks))
        self.run(self.service.__aenter__())
        self.let_time_pass(0)
        self.run(self.service.initialize_schedules())
        self.model.redefine(interval)

    def let_time_pass(self, hours):
        self.model.hour += hours
        self.service.store.database.scope.clock_offset = self.model.hour * HOUR * 10**6

    def enqueue(self, names, key, queue, priority, delay):
        for name in names:
            call = self.service.tasks.resolve(name).using(key=key, queue=queue, priority=priority, delay=delay * HOUR)
            stored = self.run(self.service.enqueue(call))
            if holder := self.model.holder(key):
                assert stored.id == holder.id
            else:
                self.model.jobs.append(Job(name, self.model.later(delay), key, queue, priority, id=stored.id))

    def claim(self, most, by_lane):
        limits = {name: each.limits for name, each in self.service.tasks.by_name.items()}
        claimant, taken = WorkerSpec("worker", limits, None, 10**15), []
        while len(taken) < most:
            demand = ClaimRequest(most - len(taken), most - len(taken), by_lane, promote=True)
            claim = self.run(self.service.store.database.write(claims.claim_next, claimant, demand))
            taken += claim.jobs
            if not claim.more:
                break
        expected = {job.id: job for job in self.model.claim(most)}
        assert {row.id for row in taken} == expected.keys()
        self.held += [(expected[row.id], row) for row in taken]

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
        if job.state not in ("failed", "cancelled"):
            assert answer is None
        elif job.key != SCHEDULED and (holder := self.model.holder(job.key)):
            assert answer.id == holder.id
        else:
            job.state, job.due, job.retries, job.is_cancelled = "waiting", self.model.later(), 0, False
            job.key = None if job.key == SCHEDULED else job.key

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
            job.id = record.id


def test_the_store_behaves_as_the_model(url):
    with asyncio.Runner() as loop:
        run_state_machine_as_test(lambda: Machine(url, loop.run), settings=seeded(10, stateful_step_count=120))
