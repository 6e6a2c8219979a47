"""What a worker says when it starts."""

import logging
from collections.abc import Sequence

from litestar_queues.config.queue import WorkerConfig
from litestar_queues.formatting import clock, suggestion
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.service import QueueService

logger = logging.getLogger(__name__)

_MOST_NAMED = 20


def log_banner(service: QueueService, config: WorkerConfig, occurrences: Sequence[QueuedTaskRecord]) -> None:
    used = {each.template.queue for each in service.tasks.by_name.values()}
    for queue in set(config.queues or ()) - used:
        logger.warning("This worker serves the queue %r, which no task names.%s", queue, suggestion(queue, used))
    if not logger.isEnabledFor(logging.INFO):
        return
    next_runs = [
        f"{each.task_name} next runs at {clock(each.scheduled_at)}"
        for each in sorted(occurrences, key=lambda each: each.scheduled_at)
    ]
    lines = {
        "store": f"{service.store.database.label}, namespace {service.config.namespace}",
        "queues": f"{', '.join(config.queues or ['all'])}; {config.concurrency} jobs at a time",
        "tasks": ", ".join(_shortened(sorted(service.tasks.by_name))) or "none (import them, or see QueueConfig.tasks)",
        "schedules": f"\n{'':13}".join(_shortened(next_runs)) or "none declared",
    }
    logger.info("Queue worker started\n%s", "\n".join(f"  {label:<11}{text}" for label, text in lines.items()))


def _shortened(items: list[str]) -> list[str]:
    return items if len(items) <= _MOST_NAMED else [*items[:_MOST_NAMED], f"and {len(items) - _MOST_NAMED:,} more"]
