"""``litestar queues schedules``."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import rich_click as click
from rich.text import Text

from litestar_queues import validation
from litestar_queues.cli import parameters
from litestar_queues.cli.context import Failure, WrongUse, with_service
from litestar_queues.cli.output import Output, details, progress, state, table
from litestar_queues.formatting import clock, in_words, plural, suggestion
from litestar_queues.jobs.options import OCCURRENCE_PREFIX
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.schedule_reports import ScheduleInfo
from litestar_queues.schedules.config import ScheduleConfig, Timetable
from litestar_queues.service import QueueService
from litestar_queues.store.schedules.catalog import unknown_schedule
from litestar_queues.times import to_datetime

_name = click.argument("name")
_cron = click.option("--cron", help="Five fields in quotes, or a nickname such as @daily.")
_interval = click.option("--interval", type=parameters.duration, help="The time between runs, such as 15m.")
_timezone = click.option("--timezone", help="An IANA name such as Europe/Berlin. UTC by default.")


@click.group()
def schedules() -> None:
    """List, create, pause and run schedules."""


@schedules.command("list")
@click.option("--task", help="Only schedules of this task.")
@with_service()
async def list_schedules(service: QueueService, output: Output, task: str | None) -> None:
    """List the stored schedules, with times in each one's zone."""
    stored = await service.list_schedules()
    found = [each for each in stored if task is None or each.task_name == task.strip()]
    rows = ((each.name, each.describe(), _state(each), _next_run(each), _last_run(each)) for each in found)
    hint = suggestion(task, {each.task_name for each in stored}) if task else ""
    output.report(
        list(map(_plain, found)),
        table(("Name", "When", "State", "Next run", "Last run"), rows)
        if found
        else f"No schedules found.{hint or ' Declared ones are stored when the app or a worker starts.'}",
    )


@schedules.command()
@_name
@with_service()
async def show(service: QueueService, output: Output, name: str) -> None:
    """Show a schedule."""
    await _show(service, output, await _require(service, name))


@schedules.command()
@click.argument("name", required=False)
@_cron
@_interval
@_timezone
@click.option("--count", type=click.IntRange(1, 10_000), default=5, show_default=True, help="How many runs to show.")
@click.option("--after", metavar="TIME", help="Start from this time, not from now.")
@with_service()
async def preview(
    service: QueueService, output: Output, name: str | None, count: int, after: str | None, **given: Any
) -> None:
    """Show the next runs, before jitter, of a schedule or of --cron or --interval."""
    timing = _without_none(given)
    if bool(name) == bool(timing):
        raise WrongUse("Give either a schedule's name, or --cron or --interval.")
    config, known_slot = await _timing_of(service, name) if name else (ScheduleConfig(task_name="-", **timing), None)
    grid, zone = Timetable(config), str(config.timezone)
    start = validation.to_timestamp(parameters.moment(after, "--after", zone) or datetime.now(UTC), "--after")
    slots = [
        grid.first_from(start + 1, validation.to_timestamp(known_slot, "A slot")) if known_slot else grid.after(start)
    ]
    while len(slots) < count:
        slots.append(grid.after(slots[-1]))
    runs = [to_datetime(slot).astimezone(ZoneInfo(zone)) for slot in slots]
    output.report(
        {"description": config.describe(), "timezone": zone, "runs": runs},
        config.describe(),
        *(f"  {run:%a} {clock(run, zone)}" for run in runs),
    )


@schedules.command()
@_name
@click.argument("task")
@click.argument("arguments", nargs=-1)
@_cron
@_interval
@_timezone
@click.option("--initial-delay", type=parameters.duration, help="The least wait before the first run.")
@click.option("--jitter", type=parameters.duration, help="Put each run off by up to this, at random.")
@click.option("--catch-up", help="After missed runs: latest (the default), all or skip.")
@click.option("--queue", help="Use this queue, not the task's own.")
@with_service()
async def create(
    service: QueueService, output: Output, name: str, task: str, arguments: Sequence[str], **given: Any
) -> None:
    """Create a schedule, or replace the one of this name. Each argument is VALUE or NAME=VALUE."""
    found = service.tasks.resolve(task).using(**_without_none({"queue": given.pop("queue")}))
    args, kwargs = parameters.call_of(found, arguments)
    schedule = await service.register_schedule(name, found, args=args, kwargs=kwargs, **_without_none(given))
    await _show(service, output, schedule)


@schedules.command()
@with_service()
async def sync(service: QueueService, output: Output) -> None:
    """Impose this code's declared schedules now, even over newer ones."""
    await service.sync_schedules()
    found = [each for each in await service.list_schedules() if each.declared and each.name in service.tasks.by_name]
    output.report(list(map(_plain, found)), f"Stored this code's definitions: {plural(len(found), 'schedule')}.")


@schedules.command()
@_name
@with_service()
async def pause(service: QueueService, output: Output, name: str) -> None:
    """Stop a schedule until it is resumed. No restart or deploy undoes this."""
    schedule = await _change(service, service.pause_schedule, name)
    output.report(_plain(schedule), f"Paused {schedule.name!r}.")


@schedules.command()
@_name
@with_service()
async def resume(service: QueueService, output: Output, name: str) -> None:
    """Go on from the next future slot. This also brings back a declared schedule that was deleted."""
    schedule = await _change(service, service.resume_schedule, name)
    output.report(_plain(schedule), f"Resumed {schedule.name!r}. It next runs at {_next_run(schedule)}.")


@schedules.command()
@_name
@with_service()
async def delete(service: QueueService, output: Output, name: str) -> None:
    """Delete a schedule and cancel its waiting job."""
    schedule = await _require(service, name)
    await service.delete_schedule(name)
    note = " It stays deleted until it is resumed or its declaration changes." if schedule.declared else ""
    output.report({"deleted": schedule.name}, f"Deleted {schedule.name!r}.{note}")


@schedules.command()
@_name
@with_service()
async def trigger(service: QueueService, output: Output, name: str) -> None:
    """Run a schedule's job once more, now."""
    job = await service.trigger_schedule(name)
    output.report(job.record.to_dict(), f"Job {job.id} of {job.record.task_name!r} is {job.status}.")


@schedules.command()
@_name
@click.argument("start")
@click.argument("end", default="now")
@with_service()
async def backfill(service: QueueService, output: Output, name: str, start: str, end: str) -> None:
    """Run a schedule's job for each past slot from START to END (now), both included and read in its zone."""
    zone = _zone(await _require(service, name))
    first, last = parameters.moment(start, "START", zone), parameters.moment(end, "END", zone, end_of_day=True)
    assert first and last
    with progress("Storing the jobs"):
        stored = [job.record for job in await service.backfill_schedule(name, first, last)]
    if stored:
        first, last = stored[0].scheduled_for, stored[-1].scheduled_for
    output.report(
        [{"id": job.id, "scheduled_for": job.scheduled_for} for job in stored],
        f"Enqueued {plural(len(stored), 'job')} for the slots from {clock(first, zone)} to {clock(last, zone)}.",
    )


async def _require(service: QueueService, name: str) -> ScheduleInfo:
    if found := await service.get_schedule(name):
        return found
    if (declaring := service.tasks.by_name.get(name.strip())) and declaring.schedule:
        raise Failure(
            f"The schedule {declaring.name!r} is declared but not stored. "
            "If it is new, run `litestar queues schedules sync`; if it was deleted, resume it."
        )
    raise await service.store.database.report(unknown_schedule, name.strip())


async def _change(service: QueueService, change: Callable[[str], Awaitable[bool]], name: str) -> ScheduleInfo:
    await change(name)
    return await _require(service, name)


async def _timing_of(service: QueueService, name: str) -> tuple[ScheduleConfig, datetime | None]:
    """Return a schedule's timing, stored or else declared, and a slot of its grid if it has an occurrence."""
    declaring = service.tasks.by_name.get(name.strip())
    if declaring and declaring.schedule and not await service.get_schedule(name):
        return declaring.schedule, None
    schedule = await _require(service, name)
    if schedule.config is None:
        raise Failure(schedule.describe())
    latest = await _latest_occurrence(service, schedule)
    return schedule.config, latest.scheduled_for if latest else None


async def _latest_occurrence(service: QueueService, schedule: ScheduleInfo) -> QueuedTaskRecord | None:
    return next(iter(await service.list_jobs(key=f"{OCCURRENCE_PREFIX}{schedule.name}", limit=1)), None)


def _without_none(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _zone(schedule: ScheduleInfo) -> str:
    return schedule.timezone if schedule.config else "UTC"


def _state(schedule: ScheduleInfo) -> Text:
    if schedule.problem:
        return state("broken")
    return state("paused" if not schedule.enabled else "orphaned" if schedule.orphaned else "active")


def _next_run(schedule: ScheduleInfo) -> str | None:
    return clock(schedule.next_run, _zone(schedule))


def _last_run(schedule: ScheduleInfo) -> str | None:
    return f"{clock(schedule.last_run, _zone(schedule))}, {schedule.last_status}" if schedule.last_run else None


def _plain(schedule: ScheduleInfo) -> dict[str, Any]:
    plain = msgspec.structs.asdict(schedule)
    config = plain.pop("config")
    timing = {name: getattr(config, name, None) for name in ("interval", "initial_delay", "jitter", "catch_up")}
    return plain | timing | {"description": schedule.describe()}


async def _show(service: QueueService, output: Output, schedule: ScheduleInfo) -> None:
    latest = await _latest_occurrence(service, schedule)
    job = latest.to_dict() if latest and not latest.status.is_ending else None
    plain: dict[str, Any] = {**_plain(schedule), "job": job}
    fields = {
        "Schedule": schedule.name,
        "Task": schedule.task_name,
        "When": schedule.describe(),
        "Cron": schedule.cron,
        "Jitter": f"up to {in_words(plain['jitter'])}" if plain["jitter"] else None,
        "Catch-up": plain["catch_up"],
        "Queue": schedule.queue,
        "Origin": "declared by @task" if schedule.declared else "registered at run time",
        "State": _state(schedule),
        "Next run": _next_run(schedule),
        "Its job": job and f"{job['id']}, {job['status']}",
        "Arguments": msgspec.json.encode(job["arguments"]).decode() if job and job["arguments"] else None,
        "Last run": _last_run(schedule) or "never",
    }
    note = "No live worker knows its task, so it waits for one." if schedule.orphaned and schedule.enabled else None
    output.report(plain, details(fields), note)
