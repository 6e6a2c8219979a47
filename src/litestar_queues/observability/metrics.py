"""Prometheus metrics: counts of this process's attempts, and gauges of the whole queue.

A scrape is synchronous and often on the event loop, so it never waits for the store: gauges are refreshed aside.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cache

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

from litestar_queues.config.monitoring import MetricsConfig
from litestar_queues.errors import StoreError
from litestar_queues.jobs.reports import QueueStatistics
from litestar_queues.jobs.states import ACTIVE
from litestar_queues.observability.problems import HealthReport, ProblemKind
from litestar_queues.store.db.database import Connection, Database
from litestar_queues.store.processes import registry
from litestar_queues.store.queries import counts
from litestar_queues.tasks.context import JobContext
from litestar_queues.times import to_datetime

logger = logging.getLogger(__name__)

_MOST_QUEUES = 100
_OTHER_QUEUES = "(other)"
_SECONDS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600)
# Kubernetes gives every target a label named "namespace".
_NAMESPACE = "queue_namespace"


class _Instruments:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            name, labels = f"litestar_queues_{name}", (_NAMESPACE, *labels)
            return Gauge(name, meaning, labels, registry=registry, multiprocess_mode="livemostrecent")

        def histogram(name: str, meaning: str, label: str) -> Histogram:
            name = f"litestar_queues_{name}_seconds"
            return Histogram(name, meaning, (_NAMESPACE, label), registry=registry, buckets=_SECONDS)

        self.attempts = Counter(
            "litestar_queues_attempts", "Attempts that have ended.", (_NAMESPACE, "task", "outcome"), registry=registry
        )
        self.duration = histogram("attempt_duration", "How long attempts ran.", "task")
        self.wait = histogram("wait", "The time from a job's due time to its claim.", "queue")
        self.jobs = gauge("jobs", "Active jobs.", "queue", "status")
        self.oldest = gauge("oldest_due_seconds", "The longest wait of a due job; 0 while paused.", "queue")
        self.workers = gauge("workers", "Live workers.")
        self.problems = gauge("problems", "Problems in the health report, up to 20 of a kind.", "kind")


# A registry refuses a name twice, so the services of a process share them.
_instruments_in = cache(_Instruments)


class Metrics:
    """The metrics of one open service."""

    def __init__(
        self,
        config: MetricsConfig,
        database: Database,
        task_names: Iterable[str],
        health: Callable[[], Awaitable[HealthReport]],
    ) -> None:
        self._instruments = _instruments_in(config.registry or REGISTRY)
        self._database = database
        self._namespace = database.scope.namespace
        self._health = health
        self._queues: set[str] = set()
        for name in task_names:  # increase() misses the first event of a series that did not start at 0.
            for outcome in ("completed", "failed"):
                self._instruments.attempts.labels(self._namespace, name, outcome)
        interval = config.refresh_interval
        self._refreshing = asyncio.create_task(self._keep_refreshing(interval), context=Context())

    def close(self) -> None:
        self._refreshing.cancel()

    @contextmanager
    def around_attempt(self, job: JobContext) -> Iterator[None]:
        record, started = job.record, time.monotonic()
        waited = ((record.started_at or record.scheduled_at) - record.scheduled_at).total_seconds()
        self._instruments.wait.labels(self._namespace, self._label_of(record.queue)).observe(max(0, waited))
        try:
            yield
        finally:
            self._instruments.duration.labels(self._namespace, record.task_name).observe(time.monotonic() - started)
            self._instruments.attempts.labels(self._namespace, record.task_name, job.outcome).inc()

    def _label_of(self, queue: str) -> str:
        """Callers can make up queue names without end. Task names are bounded by the code."""
        if len(self._queues) < _MOST_QUEUES:
            self._queues.add(queue)
        elif queue not in self._queues:
            self._queues.add(queue := _OTHER_QUEUES)
        return queue

    async def _keep_refreshing(self, interval: float) -> None:
        while True:
            try:
                await self._refresh_problems()
                with suppress(StoreError):  # It shows among the problems.
                    await self._refresh_queues()
            except Exception:
                logger.exception("The gauges could not be refreshed.")
            await asyncio.sleep(interval)

    async def _refresh_problems(self) -> None:
        found = [problem.kind for problem in (await self._health()).problems]
        # Without the store nothing else is known, and an alert must not clear because of that.
        for kind in [ProblemKind.STORE_UNREACHABLE] if ProblemKind.STORE_UNREACHABLE in found else ProblemKind:
            self._instruments.problems.labels(self._namespace, kind).set(found.count(kind))

    async def _refresh_queues(self) -> None:
        queues = await self._database.report(counts.by_queue)
        now = to_datetime(await self._database.report(Connection.now))
        self._instruments.workers.labels(self._namespace).set(len(await self._database.report(registry.live_workers)))
        by_label: dict[str, list[QueueStatistics]] = {label: [] for label in self._queues}
        for queue in queues:
            by_label.setdefault(self._label_of(queue.name), []).append(queue)
        for label, merged in by_label.items():
            for status in ACTIVE:
                count = sum(getattr(each, status) for each in merged)
                self._instruments.jobs.labels(self._namespace, label, status).set(count)
            oldest = min((each.oldest_due for each in merged if each.oldest_due and not each.paused), default=now)
            self._instruments.oldest.labels(self._namespace, label).set((now - oldest).total_seconds())
