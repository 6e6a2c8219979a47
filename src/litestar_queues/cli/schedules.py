"""``litestar queues schedules``."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, BinaryIO

import msgspec
import rich_click as click
from rich.segment import Segment, Segments

from litestar_queues import validation
from litestar_queues.cli.context import Failure, WrongUse, cli, shared_options, with_output, with_service, without_none
from litestar_queues.cli.output import Output, details, progress, state, table
from litestar_queues.formatting import clock, in_words, plural, suggestion
from litestar_queues.jobs.display import zone_shown
from litestar_queues.jobs.options import OCCURRENCE_PREFIX
from litestar_queues.jobs.schedule_reports import ScheduleInfo, ScheduleState
from litestar_queues.schedules import parsing
from litestar_queues.schedules.config import ScheduleConfig, zone_of
from litestar_queues.schedules.crontab import read_crontab
from litestar_queues.schedules.form_fields import FIELDS
from litestar_queues.schedules.preview import plan
from litestar_queues.service import QueueService
from litestar_queues.tasks.typed_arguments import call_of

_LARGEST_CRONTAB = 1_000_000

_name = click.argument("name")
_timing_options = shared_options(
    click.option("--cron", multiple=True, help="Five fields in quotes, or a nickname such as @daily. Repeat for more."),
    click.option("--interval", type=parsing.duration, help="The time between runs, such as 15m."),
    click.option("--rrule", help="A recurrence rule, such as 'FREQ=MONTHLY;BYMONTHDAY=-1;BYHOUR=18'."),
    click.option("--timezone", help="An IANA name such as Europe/Berlin. UTC by default."),
    click.option("--start-at", metavar="TIME", help="No run is earlier. An interval and a rule count from it."),
    click.option("--end-at", metavar="TIME", help="No run is later."),
    click.option("--max-runs", type=int, help="End after this many runs."),
    click.option("--exclude", metavar="DAYS", multiple=True, help="Days without runs, such as 2030-12-24,2030-12-31."),
    click.option("--holidays", help="A country or a region, such as DE-BY, on whose holidays it does not run."),
    click.option("--if-excluded", help="skip (the default), or move the run to the working day before or after."),
)


@cli.group()
def schedules() -> None:
    """List, create, pause and run schedules."""


@schedules.command("list")
@click.option("--task", help="Only schedules of this task.")
@click.option("--prefix", help="Only schedules whose names begin with this.")
@click.option("--state", "wanted", help=f"Only schedules in this state: {', '.join(ScheduleState)}.")
@with_service
async def list_schedules(
    service: QueueService, output: Output, task: str | None, prefix: str | None, wanted: str | None
) -> None:
    """List the stored schedules, with times in each one's zone."""
    found = await service.list_schedules(task=task, prefix=prefix, state=wanted)
    rows = ((each.name, each.describe(), state(each.state), _next_run(each), _last_run(each)) for each in found)
    hint = suggestion(task, service.tasks.by_name.keys() - {task}) if task else ""
    output.report(
        list(map(_plain, found)),
        table(("Name", "When", "State", "Next run", "Last run"), rows)
        if found
        else f"No schedules found.{hint or ' Declared ones are stored when the app or a worker starts.'}",
    )


@schedules.command()
@_name
@with_service
async def show(service: QueueService, output: Output, name: str) -> None:
    """Show a schedule."""
    await _show(service, output, await _require(service, name))


@schedules.command()
@click.argument("name", required=False)
@_timing_options
@click.option("--count", type=click.IntRange(1, 10_000), default=5, show_default=True, help="How many runs to show.")
@click.option("--after", metavar="TIME", help="Start from this time, not from now.")
@with_service
async def preview(
    service: QueueService, output: Output, name: str | None, count: int, after: str | None, **given: Any
) -> None:
    """Show the next runs, before jitter, of a schedule or of --cron, --interval or --rrule."""
    timing = _timing(given)
    if bool(name) == bool(timing):
        raise WrongUse("Give either a schedule's name, or --cron, --interval or --rrule.")
    schedule = await _stored_or_declared(service, name) if name else ScheduleConfig(task_name="-", **timing)
    zone = str(schedule.timezone)
    start = parsing.moment(after, "--after", zone) or datetime.now(UTC)
    planned = (
        schedule.plan(start, count=count) if isinstance(schedule, ScheduleInfo) else plan(schedule, start, count=count)
    )
    runs = [each.time for each in planned if each.outcome == "runs"]
    excluded = [
        {"time": each.time, "reason": each.reason, "moved_to": each.other_day}
        for each in planned
        if each.outcome != "runs"
    ]
    output.report(
        {"description": schedule.describe(), "timezone": zone, "runs": runs, "excluded": excluded},
        schedule.describe(),
        *(
            f"  {'-' if each.outcome != 'runs' else ' '} {each.time:%a} {clock(each.time, zone)}  {each.note}"
            for each in planned
        ),
        f"No runs are left{' after that' if runs else ''}." if len(runs) < count else None,
    )


@schedules.command()
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--timezone", help="The zone of the machine on which it ran.")
@click.option("--system", is_flag=True, help="Lines name a user before the command, as in /etc/crontab.")
@with_output
def convert(output: Output, file: BinaryIO, timezone: str | None, system: bool) -> None:
    """Print the tasks that take the place of a crontab, read from FILE or from standard input.

    Exits with 1 if a line cannot be converted.
    """
    if file.isatty():
        raise WrongUse("Give a crontab's file, or pipe one in: crontab -l | litestar queues schedules convert")
    data = file.read(_LARGEST_CRONTAB + 1)
    if len(data) > _LARGEST_CRONTAB:
        raise WrongUse(f"A crontab may have up to {_LARGEST_CRONTAB:,} bytes. Is this the right file?")
    text = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8", "replace")
    crontab = read_crontab(text, timezone, has_users=system)
    if not crontab.entries:
        raise Failure("That crontab has no lines to convert.")
    output.report(crontab, Segments([Segment(crontab.as_python() + "\n")]))  # Code must not be wrapped.
    if left_out := [str(entry.line) for entry in crontab.entries if not entry.options]:
        raise Failure(f"Lines not converted: {', '.join(left_out[:20])}. Their CHECK comments say why.")


@schedules.command()
@_name
@click.argument("task")
@click.argument("arguments", nargs=-1)
@_timing_options
@click.option("--initial-delay", type=parsing.duration, help="The least wait before the first run.")
@click.option("--jitter", type=parsing.duration, help="Put each run off by up to this, at random.")
@click.option("--catch-up", help="After missed runs: latest (the default), all or skip.")
@click.option("--queue", help="Use this queue, not the task's own.")
@with_service
async def create(
    service: QueueService, output: Output, name: str, task: str, arguments: Sequence[str], **given: Any
) -> None:
    """Create a schedule, or replace the one of this name. Each argument is VALUE or NAME=VALUE."""
    found = service.tasks.resolve(task).using(**without_none({"queue": given.pop("queue")}))
    args, kwargs = call_of(found, arguments)
    schedule = await service.register_schedule(name, found, args=args, kwargs=kwargs, **_timing(given))
    await _show(service, output, schedule)


@schedules.command()
@with_service
async def sync(service: QueueService, output: Output) -> None:
    """Impose this code's declared schedules now, even over newer ones."""
    await service.sync_schedules()
    found = [each for each in await service.list_schedules() if each.declared and each.name in service.tasks.by_name]
    output.report(list(map(_plain, found)), f"Stored this code's definitions: {plural(len(found), 'schedule')}.")


@schedules.command()
@_name
@with_service
async def pause(service: QueueService, output: Output, name: str) -> None:
    """Stop a schedule until it is resumed. No restart or deploy undoes this."""
    await service.pause_schedule(name)
    schedule = await _require(service, name)
    output.report(_plain(schedule), f"Paused {schedule.name!r}.")


@schedules.command()
@_name
@with_service
async def resume(service: QueueService, output: Output, name: str) -> None:
    """Go on from the next future slot. This also brings back a declared schedule that was deleted."""
    await service.resume_schedule(name)
    schedule = await _require(service, name)
    resumed = f"Resumed {schedule.name!r}. It next runs at {_next_run(schedule)}."
    finished = f"{schedule.name!r} is finished. Only a changed definition gives it more runs."
    output.report(_plain(schedule), finished if schedule.state is ScheduleState.FINISHED else resumed)


@schedules.command()
@_name
@with_service
async def delete(service: QueueService, output: Output, name: str) -> None:
    """Delete a schedule and cancel its waiting job."""
    schedule = await _require(service, name)
    await service.delete_schedule(name)
    note = " It stays deleted until it is resumed or its declaration changes." if schedule.declared else ""
    output.report({"deleted": schedule.name}, f"Deleted {schedule.name!r}.{note}")


@schedules.command()
@_name
@with_service
async def trigger(service: QueueService, output: Output, name: str) -> None:
    """Run a schedule's job once more, now."""
    job = await service.trigger_schedule(name)
    output.report(job.record.to_dict(), f"Job {job.id} of {job.record.task_name!r} is {job.status}.")


@schedules.command()
@_name
@click.argument("start")
@click.argument("end", default="now")
@click.option("--rerun", is_flag=True, help="Run slots that have completed again.")
@with_service
async def backfill(service: QueueService, output: Output, name: str, start: str, end: str, rerun: bool) -> None:
    """Run a schedule's job for each past slot from START to END (now), both included and read in its zone.

    A slot whose job has completed, or is still active, is skipped.
    """
    zone = zone_shown(schedule := await _require(service, name))
    first = parsing.moment(start, "START", zone, past=True)
    last = parsing.moment(end, "END", zone, end_of_day=True, past=True)
    assert first and last
    with progress("Storing the jobs"):
        results, new, skipped = await service.schedule_console.backfill(schedule.name, first, last, rerun=rerun)
    stored = [each.record for each in results]
    active = sum(job.status != "completed" for job in stored) - new
    completed = skipped - active
    if stored:
        first, last = stored[0].scheduled_for, stored[-1].scheduled_for
    output.report(
        [{"id": job.id, "scheduled_for": job.to_dict()["scheduled_for"]} for job in stored],
        f"Enqueued {plural(new, 'job')} for the slots from {clock(first, zone)} to {clock(last, zone)}.",
        f"Skipped {plural(completed, 'completed slot')}. Add --rerun to run those again." if completed else None,
        f"Skipped {plural(active, 'slot')} whose earlier job has not ended." if active else None,
    )


async def _require(service: QueueService, name: str) -> ScheduleInfo:
    if found := await service.get_schedule(name):
        return found
    if service.tasks.declared_schedule(name.strip()):
        raise Failure(
            f"The schedule {name.strip()!r} is declared but not stored. "
            "If it is new, run `litestar queues schedules sync`; if it was deleted, resume it."
        )
    return (await service.insights.schedule(name, runs=0)).info  # That raises, and suggests a name.


async def _stored_or_declared(service: QueueService, name: str) -> ScheduleInfo | ScheduleConfig:
    if (declared := service.tasks.declared_schedule(name.strip())) and not await service.get_schedule(name):
        return declared
    schedule = await _require(service, name)
    if schedule.config is None:
        raise Failure(schedule.describe())
    return schedule


def _timing(given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were given, with times read in the schedule's zone."""
    zone = zone_of(given["timezone"] or "UTC", given["rrule"])
    read = {
        "cron": given["cron"] or None,
        "start_at": parsing.moment(given["start_at"], "--start-at", zone),
        "end_at": parsing.moment(given["end_at"], "--end-at", zone, end_of_day=True),
        "exclude": validation.words(given["exclude"], "--exclude") or None,
    }
    return without_none(given | read)


def _next_run(schedule: ScheduleInfo) -> str | None:
    return clock(schedule.next_run, zone_shown(schedule))


def _last_run(schedule: ScheduleInfo) -> str | None:
    return f"{clock(schedule.last_run, zone_shown(schedule))}, {schedule.last_status}" if schedule.last_run else None


def _plain(schedule: ScheduleInfo) -> dict[str, Any]:
    plain = msgspec.structs.asdict(schedule)
    config = plain.pop("config")
    del plain["slot"]
    timing = {name: getattr(config, name, None) for name in FIELDS if name not in ("cron", "rrule", "timezone")}
    return plain | timing | {"description": schedule.describe()}


async def _show(service: QueueService, output: Output, schedule: ScheduleInfo) -> None:
    latest = await service.list_jobs(key=OCCURRENCE_PREFIX + schedule.name, limit=1)
    job = latest[0].to_dict() if latest and not latest[0].status.is_ending else None
    plain: dict[str, Any] = {**_plain(schedule), "job": job}
    fields = {
        "Schedule": schedule.name,
        "Task": schedule.task_name,
        "When": schedule.describe(),
        "Cron": "; ".join(schedule.cron) if isinstance(schedule.cron, tuple) else schedule.cron,
        "Rule": schedule.rrule and " ".join(schedule.rrule.split()),
        "Runs": f"{schedule.run_count:,} of {plain['max_runs']:,}" if plain["max_runs"] else None,
        "Jitter": f"up to {in_words(plain['jitter'])}" if plain["jitter"] else None,
        "Catch-up": plain["catch_up"],
        "Queue": schedule.queue,
        "Origin": "declared by @task" if schedule.declared else "registered at run time",
        "State": state(schedule.state),
        "Next run": _next_run(schedule),
        "Its job": job and f"{job['id']}, {job['status']}",
        "Arguments": msgspec.json.encode(job["arguments"]).decode() if job and job["arguments"] else None,
        "Last run": _last_run(schedule) or "never",
    }
    reasons = [each for each in await service.explain_schedule(schedule.name) if each.kind != "not_due"]
    output.report(plain | {"reasons": reasons}, details(fields), *(each.message for each in reasons))
