"""The list of schedules, one schedule, and what can be done to one."""

from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from litestar import Response

from litestar_queues.jobs.schedule_reports import ScheduleView
from litestar_queues.observability.health import OVERDUE_AFTER
from litestar_queues.web.dashboard import delays
from litestar_queues.web.dashboard.context import RequestContext
from litestar_queues.web.dashboard.timeline import Timeline

_PAGE = 25
_RUNS_IN_STRIP = 16
_RUNS_LISTED = 30


async def show_list(visit: RequestContext) -> Response[Any]:
    visit.fields("search", "state", "after")
    text, state, after = visit.field("search"), visit.field("state").lower(), visit.field("after")
    found = await visit.service.insights.schedules(
        text=text, state=state or "all", after=after, limit=_PAGE + 1, runs=_RUNS_IN_STRIP
    )
    now = await visit.service.insights.now()
    return visit.render(
        "schedules",
        now=now,
        timeline=Timeline(now),
        marks={each.info.name: _marks(each, now) for each in found},
        schedules=found[:_PAGE],
        search=text,
        state="" if state == "all" else state,
        after=after,
        next_after=found[_PAGE - 1].info.name if len(found) > _PAGE else None,
    )


async def show(visit: RequestContext) -> Response[Any]:
    schedule = await visit.service.insights.schedule(visit.field("name"), runs=_RUNS_LISTED)
    info, now = schedule.info, await visit.service.insights.now()
    marks = _marks(schedule, now)
    return visit.render(
        "schedule",
        now=now,
        timeline=Timeline(now),
        marks=marks,
        delays=await delays.explain(visit.service, info.queue, info.name) if marks and info.enabled else [],
        schedule=schedule,
        zone=_zone_of(schedule),
    )


async def change(visit: RequestContext) -> Response[Any]:
    action, back, service = visit.action(("pause", "resume", "run", "backfill")), visit.back(), visit.service
    schedule = await service.insights.schedule(visit.field("name"), runs=0)
    name, count = schedule.info.name, None
    if action == "backfill":
        zone = ZoneInfo(_zone_of(schedule))
        count = len(await service.backfill_schedule(name, visit.time("start", zone), visit.time("end", zone, fold=1)))
    elif action == "run":
        await service.trigger_schedule(name)
    else:
        await (service.pause_schedule if action == "pause" else service.resume_schedule)(name)
    return visit.redirect(back, f"schedule-{action}", count)


def _zone_of(schedule: ScheduleView) -> str:
    return schedule.info.timezone if schedule.info.config else "UTC"


def _marks(schedule: ScheduleView, now: datetime) -> list[str]:
    info = schedule.info
    is_late = info.next_run is None or now - info.next_run > timedelta(seconds=OVERDUE_AFTER)
    marks = {
        "paused": not info.enabled,
        "unreadable": info.problem,
        "orphaned": info.orphaned,
        "overdue": info.enabled and is_late and not schedule.is_running,
    }
    return [mark for mark, applies in marks.items() if applies]
