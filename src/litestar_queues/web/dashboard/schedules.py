"""The list of schedules, one schedule, and what can be done to one."""

from datetime import datetime
from secrets import token_hex
from typing import Any
from zoneinfo import ZoneInfo

from litestar import Response

from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.display import zone_shown
from litestar_queues.jobs.reports import ReasonKind
from litestar_queues.jobs.schedule_reports import ScheduleState, ScheduleView
from litestar_queues.web.dashboard.context import Refusal, RequestContext
from litestar_queues.web.dashboard.schedule_calendar import JOBS_READ, Month
from litestar_queues.web.dashboard.timeline import Timeline

_PAGE = 25
_RUNS_IN_STRIP = 16
_RUNS_LISTED = 30
_FILTERS = ("search", "prefix", "task", "state")


async def show_list(context: RequestContext) -> Response[Any]:
    query = context.fields(*_FILTERS, "after")
    after = query.pop("after", "")
    if (state := query.pop("state", "all").lower()) != "all":
        query["state"] = state
    found = await context.service.schedule_console.find(**query, after=after, limit=_PAGE + 1, runs=_RUNS_IN_STRIP)
    now = await context.service.insights.now()
    return context.render(
        "schedules",
        now=now,
        timeline=Timeline(now),
        schedules=found[:_PAGE],
        query=query,
        states=list(ScheduleState),
        tasks=sorted(context.service.tasks.by_name),
        after=after,
        next_after=found[_PAGE - 1].info.name if len(found) > _PAGE else None,
        request_id=token_hex(8),
    )


async def show(context: RequestContext, backfill_mistake: str = "") -> Response[Any]:
    service = context.service
    schedule = await service.insights.schedule(context.field("name"), runs=_RUNS_LISTED)
    info, now, zone = schedule.info, await service.insights.now(), zone_shown(schedule.info)
    is_held_up = info.state in (ScheduleState.UNREADABLE, ScheduleState.ORPHANED) or schedule.is_overdue(now)
    reasons = await service.explain_schedule(info.name) if is_held_up else []
    runs = await service.schedule_console.latest_runs(info.name, JOBS_READ)
    return context.render(
        "schedule",
        400 if backfill_mistake else 200,
        now=now,
        timeline=Timeline(now),
        delays=[each.message for each in reasons if each.kind != ReasonKind.NOT_DUE],
        schedule=schedule,
        zone=zone,
        month=Month(context.field("month"), info, runs, now, zone),
        request_id=token_hex(8),
        backfill_mistake=backfill_mistake,
    )


async def change(context: RequestContext) -> Response[Any]:
    action, back, service = context.action(("pause", "resume", "run", "backfill")), context.back(), context.service
    schedule = await service.insights.schedule(context.field("name"), runs=0)
    name = schedule.info.name
    if action == "backfill":
        return await _backfill(context, schedule, back)
    if action == "run":
        await service.schedule_console.trigger(name, context.field("request") or token_hex(8))
    else:
        await (service.pause_schedule if action == "pause" else service.resume_schedule)(name)
    return context.redirect(back, f"schedule-{action}")


async def _backfill(context: RequestContext, schedule: ScheduleView, back: str) -> Response[Any]:
    service, zone = context.service, ZoneInfo(zone_shown(schedule.info))
    asked_at: datetime = context.time("asked_at") if context.field("asked_at") else await service.insights.now()
    try:
        start, end = context.time("start", zone), context.time("end", zone, fold=1)
        done = await service.schedule_console.backfill(
            schedule.info.name, start, end, asked_at, rerun=bool(context.field("rerun"))
        )
    except (Refusal, ConfigurationError) as error:
        return await show(context, error.detail if isinstance(error, Refusal) else str(error))
    if done.queued or not done.skipped:
        return context.redirect(back, "schedule-backfill-rest" if done.skipped else "schedule-backfill", done.queued)
    return context.redirect(back, "schedule-backfill-none", done.skipped)
