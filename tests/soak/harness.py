"""One soak on one store: start everything, inflict faults, let it settle, and leave journals for the checker."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress

from tests.soak.calendars import calendars, write_zone
from tests.soak.chaos import END_SESSIONS, Chaos
from tests.soak.deployment import FOR_EVER, Deployment, Place
from tests.soak.journal import Active, Calendar, Calm, Crashed, Limit, Schedule, Workflow, Wrote
from tests.soak.processes import Quota, Share, forking
from tests.soak.sabotage import sabotage
from tests.soak.workload import (
    CAP,
    CONCURRENCY,
    PARTITION_CAP,
    PRODUCERS,
    QUEUES,
    RATE,
    WORKERS,
    Settings,
    is_declared,
    timings,
)
from tests.support.network import Relay
from tests.support.postgres import PostgresCluster
from tests.support.queue import DRIVER_ERRORS, run_sql

# A shutdown waits for connections that a partition has caught in mid-handshake.
_SERVER = {"authentication_timeout": "2s"}
# The release's sessions can keep their locks until the server finds that their client has gone.
_KEEPALIVE = 25
_OF_OURS = "FROM litestar_queues_jobs WHERE namespace = 'default'"
_ACTIVE = [
    f"{_OF_OURS} AND status = '{status}'" for status in ("pending", "scheduled", "blocked", "running", "waiting")
]
_BACKLOG = "SELECT " + " + ".join(f"(SELECT count(*) {each} AND schedule_name IS NULL)" for each in _ACTIVE)
_WORKFLOWS = f"{_OF_OURS} AND task_name = 'flow'"
_SESSIONS = (
    "SELECT string_agg(concat_ws(' ', pid, state, wait_event, now() - state_change, left(query, 60)), '; ') FROM "
    "(SELECT * FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() "
    "AND state <> 'idle' ORDER BY xact_start LIMIT 5) AS oldest"
)
_UNENDED = "finished_at IS NULL"
_OF_A_CALENDAR = "LIKE '%.calendar.%'"
# The part of the run that the release has.
_BEFORE_UPGRADE = 0.2


class Soak:
    def __init__(self, store, directory, options, release):
        self._store, self._directory, self._options, self._release = store, directory, options, release
        self._calendars_stored_by = FOR_EVER

    async def run(self):
        options = self._options
        async with AsyncExitStack() as opened:
            cluster = opened.enter_context(PostgresCluster(_SERVER)) if self._store == "postgres" else None
            self._url = cluster.url() if cluster else f"sqlite:///{self._directory / 'queue.db'}"
            settings = Settings("", str(self._directory), self._url, options.lease, options.schedules)
            settings.is_sabotaged, settings.release = options.sabotage, self._release and str(self._release)
            serial = "serial" if cluster else "integer"
            run_sql(self._url, f"CREATE TABLE ledger (id {serial} PRIMARY KEY, number bigint, entry text)")
            self._deployment = deployment = Deployment(settings, options.seed)

            async def relay():
                return cluster and await opened.enter_async_context(Relay(self._url, keepalive=_KEEPALIVE))

            for queues in QUEUES:
                deployment.workers.append(Place("worker", await relay(), queues=queues))
            for _ in range(PRODUCERS):
                deployment.producers.append(Place("producer", await relay(), forking.RawValue(Share)))
            opened.push_async_callback(deployment.close)

            self._running = []
            opened.callback(self._stop_replacing)
            try:
                async with asyncio.timeout(options.time_limit) as deployment.time_limit:
                    await self._put_to_the_test(cluster)
            except TimeoutError:
                if cluster and not cluster.running:
                    cluster.start()
                sessions = await self._number(_SESSIONS) if cluster else None
                evidence = f"it had not settled when it was given up. Open transactions: {sessions}"
                deployment.journal.write(Crashed("the soak", evidence))
            self._stop_replacing()
            await asyncio.gather(*(deployment.terminate(place.process) for place in deployment.workers))
            if cluster:  # A session that is left over must not keep the tables from being read.
                await asyncio.to_thread(run_sql, self._url, END_SESSIONS)
            await self._note_the_end()

    def _stop_replacing(self):
        for each in self._running:
            each.cancel()

    async def _put_to_the_test(self, cluster):
        deployment, options = self._deployment, self._options
        if not self._release:
            deployment.settings.calendar_span = self._open_calendars()
        self._running += [asyncio.create_task(deployment.keep_filled(place)) for place in deployment.workers]
        await _until(self._have_workers_started)
        start = time.time()
        upgrade_at, end = start + options.seconds * _BEFORE_UPGRADE * bool(self._release), start + options.seconds
        shares = [place.share for place in deployment.producers]
        for share in shares:
            share.jobs = Quota(-(-options.jobs // PRODUCERS), start, end)
            share.workflows = Quota(-(-options.workflows // PRODUCERS), upgrade_at, end)
        producing = [asyncio.create_task(deployment.keep_filled(place)) for place in deployment.producers]
        self._running += [*producing, asyncio.create_task(deployment.watch_memory())]
        chaos = Chaos(deployment, cluster, options.seed)

        async def upgrade():
            if self._release:
                await _until(lambda: time.time() >= upgrade_at and all(each.jobs.stored for each in shares))
                await chaos.upgrade(self._open_calendars())

        async def much_is_left():
            """A slow machine gets up to twice as long, so that few jobs run in peace."""
            if time.time() > end + options.seconds:
                return False
            jobs = await self._number(_BACKLOG)
            workflows = await self._number(f"SELECT count(*) {_WORKFLOWS} AND task_key IS NOT NULL AND {_UNENDED}")
            if jobs is None or workflows is None:  # A fault has the database down.
                return True
            jobs += sum(each.jobs.left for each in shares)
            workflows += sum(each.workflows.left for each in shares)
            return jobs > max(options.jobs / 5, 50_000) or workflows > options.workflows / 5

        async with asyncio.TaskGroup() as together:
            together.create_task(sabotage(self._url) if options.sabotage else chaos.run(options.seconds, much_is_left))
            together.create_task(upgrade())
            together.create_task(self._await_calendars())
        deployment.journal.write(Calm(time.time()))
        await asyncio.gather(*producing)
        await self._settle()

    def _have_workers_started(self):
        processes = [place.process for place in self._deployment.workers]
        return all(each and each.has_started and each.exit_code is None for each in processes)

    def _open_calendars(self):
        now = int(time.time())
        span = now, now + max(15, int(self._options.seconds * (1 - _BEFORE_UPGRADE)))
        write_zone(self._directory / "zones", *span)
        return span

    async def _await_calendars(self):
        """A schedule owes no slot from before it was stored."""
        settings = self._deployment.settings
        await _until(lambda: settings.calendar_span)
        wanted = len(calendars(*settings.calendar_span))
        await self._none(f"SELECT {wanted} - count(*) FROM litestar_queues_schedules WHERE name {_OF_A_CALENDAR}")
        self._calendars_stored_by = time.time()

    async def _settle(self):
        """Wait until the database shows nothing left to do. This only picks the moment: the journals decide."""
        endless = f"FROM litestar_queues_schedules WHERE timing LIKE '%\"cron\":null%' AND name NOT {_OF_A_CALENDAR}"
        version = self._deployment.settings.version
        # While a deploy has all the new workers down, the one old worker rightly takes it for a rollback.
        await _until(self._have_workers_started)
        await self._none(f"SELECT count(*) {endless} AND declared AND payload NOT LIKE '[[{version}]%'")
        for _ in range(2):  # An occurrence that had begun under another version keeps its arguments.
            await self._none(f"SELECT count(*) {endless} AND coalesce(last_run, 0) < {time.time_ns() // 1000}")
        await self._none(_BACKLOG)
        await self._none(f"SELECT count(*) {_OF_OURS} AND schedule_name {_OF_A_CALENDAR} AND {_UNENDED}")

    async def _none(self, query):
        """Counting a million jobs without a rest would take a core from the workers."""
        while True:
            asked_at = time.monotonic()
            if await self._number(query) == 0:
                return
            await asyncio.sleep(min(10, max(0.25, 20 * (time.monotonic() - asked_at))))

    async def _number(self, query):
        with suppress(*DRIVER_ERRORS):
            return (await asyncio.to_thread(run_sql, self._url, query))[0][0]
        return None

    async def _note_the_end(self):
        journal, settings = self._deployment.journal, self._deployment.settings
        query = " UNION ALL ".join(f"SELECT schedule_name, scheduled_at {each}" for each in _ACTIVE)
        for schedule, due in await asyncio.to_thread(run_sql, self._url, query):
            journal.write(Active(schedule, due / 1e6 - time.time()))
        for name, timing in timings(settings.schedules, settings.version).items():
            version = settings.version if is_declared(name) else None
            journal.write(Schedule(name, timing.get("interval"), timing.get("catch_up") == "all", version))
        for name, plan in calendars(*settings.calendar_span).items() if settings.calendar_span else ():
            journal.write(Calendar(name, self._calendars_stored_by, plan.slots and list(plan.slots), plan.runs))
        for number, status in await asyncio.to_thread(run_sql, self._url, f"SELECT task_key, status {_WORKFLOWS}"):
            journal.write(Workflow(int(number), status))
        for row in await asyncio.to_thread(run_sql, self._url, "SELECT number, entry FROM ledger ORDER BY id"):
            journal.write(Wrote(*row))
        journal.write(Limit("capped", at_once=CAP))
        journal.write(Limit("overrunning", at_once=1))
        journal.write(Limit("partitioned", at_once=PARTITION_CAP))
        journal.write(Limit("ordered", at_once=1, ordered=True))
        journal.write(Limit("debounced", at_once=1))
        # The rate holds for claims. Each slot may start a job in this second that was claimed in the one before.
        journal.write(Limit("rated", per_second=RATE + WORKERS * CONCURRENCY))


async def _until(condition):
    while not condition():
        await asyncio.sleep(0.05)
