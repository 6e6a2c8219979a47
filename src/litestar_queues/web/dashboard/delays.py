"""Why a job that is due has not started."""

from litestar_queues.service import QueueService


async def explain(service: QueueService, queue: str, schedule_name: str | None) -> list[str]:
    if await service.insights.is_paused(queue):
        return [f"The queue {queue!r} is paused. Resume it on the overview."]
    return [
        problem.message
        for problem in (await service.health()).problems
        if problem.subject == (schedule_name if problem.kind.startswith("schedule") else queue)
    ]
