"""The list of schedules, one schedule, and what can be done to one."""

from typing import Any
from zoneinfo import ZoneInfo

from litestar import Response

from litestar_queues.jobs.schedule_reports import ScheduleState, ScheduleView
from litestar_queues.web.dashboard import delays
from litestar_queues.web.dashboard.context import RequestContext
from litestar_queues.web.dashboard.timeline import Timeline

_PAGE = 25
_RUNS_IN_STRIP = 16
_RUNS_LISTED = 30


async def show_list(context: RequestContext) -> Response[Any]:
    context.fields("search", "state", "after")
    text, state, after = context.field("search"), context.field("state").lower(), context.field("after")
    found = await context.service.insights.schedules(
        text=text, state=state or "all", after=after, limit=_PAGE + 1, runs=_RUNS_IN_STRIP
    )
    now = await context.service.insights.now()
    return context.render(
        "schedules",
        now=now,
        timeline=Timeline(now),
        schedules=found[:_PAGE],
        search=text,
        state="" if state == "all" else state,
        after=after,
        next_after=found[_PAGE - 1].info.name if len(found) > _PAGE else None,
    )


async def show(context: RequestContext) -> Response[Any]:
    schedule = await context.service.insights.schedule(context.field("name"), runs=_RUNS_LISTED)
    info, now = schedule.info, await context.service.insights.now()
    is_held_up = info.state in (ScheduleState.UNREADABLE, ScheduleState.ORPHANED, ScheduleState.OVERDUE)
    return context.render(
        "schedule",
        now=now,
        timeline=Timeline(now),
        delays=await delays.explain(context.service, info.queue, info.name) if is_held_up else [],
        schedule=schedule,
        zone=_zone_of(schedule),
    )


async def change(context: RequestContext) -> Response[Any]:
    action, back, service = context.action(("pause", "resume", "run", "backfill")), context.back(), context.service
    schedule = await service.insights.schedule(context.field("name"), runs=0)
    name, count = schedule.info.name, None
    if action == "backfill":
        zone = ZoneInfo(_zone_of(schedule))
        count = len(
            await service.backfill_schedule(name, context.time("start", zone), context.time("end", zone, fold=1))
        )
    elif action == "run":
        await service.trigger_schedule(name)
    else:
        await (service.pause_schedule if action == "pause" else service.resume_schedule)(name)
    return context.redirect(back, f"schedule-{action}", count)


def _zone_of(schedule: ScheduleView) -> str:
    return schedule.info.timezone if schedule.info.config else "UTC"
