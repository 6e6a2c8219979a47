"""Why a schedule is late."""

from litestar_queues.jobs.reports import ReasonKind
from litestar_queues.service import QueueService


async def explain(service: QueueService, queue: str, schedule_name: str) -> list[str]:
    return [each.message for each in await service.explain_schedule(schedule_name) if each.kind != ReasonKind.NOT_DUE]
