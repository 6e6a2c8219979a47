"""The overview: what needs attention, charts, queues and workers."""

from typing import Any

from litestar import Response

from litestar_queues import validation
from litestar_queues.jobs.schedule_reports import ScheduleView
from litestar_queues.web.dashboard import charts
from litestar_queues.web.dashboard.context import RequestContext

_FAILED_SCHEDULES_SHOWN = 5
_QUEUES_SHOWN = 100


async def show(context: RequestContext) -> Response[Any]:
    span_name = validation.choice(context.field("span") or "hour", "span", charts.SPANS)
    span, insights = charts.SPANS[span_name], context.service.insights
    health = await context.service.health()
    failing = await insights.schedules(text="", state="failing", after="", limit=_FAILED_SCHEDULES_SHOWN + 1, runs=3)
    periods, counted_until = await insights.activity(span.step, span.periods)
    queues = await insights.queues()
    busiest = sorted(queues, key=lambda queue: (not queue.paused, -queue.pending))[:_QUEUES_SHOWN]
    return context.render(
        "overview",
        health=health,
        failing=list(filter(_is_unmended, failing[:_FAILED_SCHEDULES_SHOWN])),
        more_failing=len(failing) > _FAILED_SCHEDULES_SHOWN,
        spans=charts.SPANS,
        span_name=span_name,
        completed=charts.count_chart(periods, span, "completed"),
        failed=charts.count_chart(periods, span, "failed"),
        waits=charts.wait_chart(periods, span),
        counted_until=counted_until,
        queues=sorted(busiest, key=lambda queue: queue.name),
        queue_count=len(queues),
        workers=await insights.workers(),
        now=await insights.now(),
    )


async def change_queue(context: RequestContext) -> Response[Any]:
    changes = {"pause": context.service.pause_queue, "resume": context.service.resume_queue}
    action, back = context.action(changes), context.back()
    await changes[action](context.field("name"))
    return context.redirect(back, f"queue-{action}")


def _is_unmended(schedule: ScheduleView) -> bool:
    """Whether nobody has yet paused a schedule that failed, or run it again with success."""
    last = schedule.last_finished
    return schedule.info.enabled and not (last and last.status == "completed")
