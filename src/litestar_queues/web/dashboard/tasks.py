"""The page of tasks."""

from typing import Any

from litestar import Response

from litestar_queues.web.dashboard.context import RequestContext


async def show_list(context: RequestContext) -> Response[Any]:
    service = context.service
    return context.render("tasks", tasks=await service.get_task_statistics(), now=await service.insights.now())
