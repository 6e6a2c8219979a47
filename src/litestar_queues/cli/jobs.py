"""``litestar queues enqueue`` and ``litestar queues jobs``."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import msgspec
import rich_click as click

from litestar_queues.cli.context import Failure, WrongUse, with_service
from litestar_queues.cli.output import Output, details, progress, state, table
from litestar_queues.formatting import clock, plural, suggestion
from litestar_queues.jobs.filters import JobFilter
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.states import JobStatus
from litestar_queues.schedules import parsing
from litestar_queues.service import QueueService
from litestar_queues.tasks.typed_arguments import call_of

F = TypeVar("F", bound=Callable[..., Any])

_LONGEST_ERROR_IN_A_LIST = 60
_FILTERS = (
    click.option("--task", "task_name", help="Only jobs of this task."),
    click.option("--status", help=f"Only jobs that are {', '.join(JobStatus)}."),
    click.option("--queue", help="Only jobs in this queue."),
    click.option("--key", help="Only jobs with this key."),
    click.option("--schedule", "schedule_name", help="Only jobs of this schedule."),
    click.option("--error", help="Only failed jobs whose error starts with this."),
    click.option("--since", metavar="TIME", help="Only jobs created from then on: a date, a UTC time or '2h ago'."),
    click.option("--until", metavar="TIME", help="Only jobs created up to then."),
)


def _filters(command: F) -> F:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


@click.command()
@click.argument("task")
@click.argument("arguments", nargs=-1)
@click.option("--delay", type=parsing.duration, help="Start no sooner than this from now, such as 10m.")
@click.option("--at", metavar="TIME", help="Start no sooner than this. UTC, unless it has an offset.")
@click.option("--queue", help="Use this queue, not the task's own.")
@click.option("--priority", type=int, help="Higher runs first.")
@click.option("--key", help="Allow one active job with this key.")
@click.option("--retries", type=int, help="Try again this often after a failure.")
@click.option("--timeout", type=parsing.duration, help="Stop an attempt after this long.")
@click.option("--expires", type=parsing.duration, help="Give up if it has not started this long after it is due.")
@click.option("--wait", is_flag=True, help="Wait for the job's ending, and fail unless it completes.")
@with_service()
async def enqueue(
    service: QueueService, output: Output, task: str, arguments: Sequence[str], wait: bool, **options: Any
) -> None:
    """Store a job. Each argument is VALUE or NAME=VALUE, as text or JSON."""
    options["run_at"] = parsing.moment(options.pop("at"), "--at")
    found = service.tasks.resolve(task).using(**{name: each for name, each in options.items() if each is not None})
    args, kwargs = call_of(found, arguments)
    job = await service.enqueue(found, *args, **kwargs)
    if not wait:
        due = f"due at {clock(job.record.scheduled_at)}" if job.status == JobStatus.SCHEDULED else job.status
        output.report(job.record.to_dict(), f"Job {job.id} of {found.name!r} is {due}.")
        return
    with progress(f"Waiting for job {job.id}"):
        await job.wait()
    _show(output, job.record)
    if job.status != JobStatus.COMPLETED:
        raise Failure(f"Job {job.id} did not complete: it ended as {job.status}.")


@click.group()
def jobs() -> None:
    """List, inspect, retry and cancel jobs."""


@jobs.command("list")
@_filters
@click.option("--limit", type=int, default=20, show_default=True, help="How many to show.")
@click.option("--before", metavar="ID", help="Only jobs older than this one, for the next page.")
@with_service()
async def list_jobs(service: QueueService, output: Output, limit: int, before: str | None, **given: Any) -> None:
    """List jobs, newest first."""
    match = _match(given)
    page = await service.list_jobs(limit=limit, before=before, **match)
    rows = ((job.id, job.task_name, state(job.status), job.queue, clock(job.scheduled_at), _gist(job)) for job in page)
    output.report(
        {"jobs": [job.to_dict() for job in page], "next_before": page.next_before},
        table(("Id", "Task", "Status", "Queue", "Due", "Error"), rows) if page else _no_match(service, match),
        f"For the next page, add --before {page.next_before}." if page.next_before else None,
    )


@jobs.command()
@click.argument("job_id", metavar="ID")
@with_service()
async def show(service: QueueService, output: Output, job_id: str) -> None:
    """Show a job, with the traceback of each failed attempt."""
    _show(output, await _require(service, job_id))


@jobs.command()
@click.argument("ids", nargs=-1)
@_filters
@click.option("--all", "everything", is_flag=True, help="Every failed, cancelled and expired job.")
@with_service()
async def retry(service: QueueService, output: Output, **given: Any) -> None:
    """Run failed, cancelled or expired jobs again, by id or by filter."""
    rule = "only failed, cancelled and expired jobs can be retried"
    await _change(service, output, "retried", service.retry_job, service.retry_jobs, rule, **given)


@jobs.command()
@click.argument("ids", nargs=-1)
@_filters
@click.option("--all", "everything", is_flag=True, help="Every waiting and running job.")
@with_service()
async def cancel(service: QueueService, output: Output, **given: Any) -> None:
    """Cancel waiting or running jobs, by id or by filter."""
    rule = "only waiting and running jobs can be cancelled"
    await _change(service, output, "cancelled", service.cancel_job, service.cancel_jobs, rule, **given)


async def _change(
    service: QueueService,
    output: Output,
    done: str,
    change_one: Callable[[int], Any],
    change_matching: Callable[..., Any],
    rule: str,
    *,
    ids: Sequence[str],
    everything: bool,
    **given: Any,
) -> None:
    match = _match(given)
    if [bool(ids), bool(match), everything].count(True) != 1:
        raise WrongUse("Say which jobs in exactly one way: by their ids, by filters such as --task, or with --all.")
    if ids:
        named = {job.id: job for job in [await _require(service, each) for each in ids]}
        refused = [job for job in named.values() if not await change_one(job.id)]
        count, note = len(named) - len(refused), None
    else:
        total = await service.count_jobs(**match)
        with progress("Working", total) as advance:
            count = await change_matching(on_progress=advance, **match)
        refused, note = [], None if total else _no_match(service, match)
    output.report({done: count}, f"{done.capitalize()} {plural(count, 'job')}.", note)
    if refused:
        raise Failure("\n".join(f"Job {job.id} is {job.status}, and {rule}." for job in refused))


def _match(given: dict[str, Any]) -> JobFilter:
    given["since"] = parsing.moment(given["since"], "--since", past=True)
    given["until"] = parsing.moment(given["until"], "--until", end_of_day=True, past=True)
    return cast("JobFilter", {name: value for name, value in given.items() if value is not None})


def _no_match(service: QueueService, match: JobFilter) -> str:
    name = match.get("task_name")
    is_unknown = name and name not in service.tasks.by_name
    return f"No jobs match.{suggestion(str(name), service.tasks.by_name) if is_unknown else ''}"


async def _require(service: QueueService, job_id: str) -> QueuedTaskRecord:
    if job := await service.get_job(job_id):
        return job
    raise Failure(f"There is no job {job_id.strip()}. Its record may have passed its retention.")


def _gist(job: QueuedTaskRecord) -> str:
    first_line = (job.error or "").partition("\n")[0]
    return first_line if len(first_line) <= _LONGEST_ERROR_IN_A_LIST else f"{first_line[:_LONGEST_ERROR_IN_A_LIST]}..."


def _show(output: Output, job: QueuedTaskRecord) -> None:
    shown = job.to_dict()
    as_json = {name: msgspec.json.encode(value).decode() for name, value in shown.items() if value not in (None, {})}
    fields = {
        "Job": job.id,
        "Task": job.task_name,
        "Status": state(job.status),
        "Arguments": as_json.get("arguments"),
        "Queue": job.queue,
        "Priority": job.priority or None,
        "Key": job.key,
        "Schedule": job.schedule_name,
        "Retries": f"{job.retry_count} of {job.max_retries}" if job.max_retries else None,
        "Created": clock(job.created_at),
        "Due": clock(job.scheduled_at),
        "Expires": clock(job.expires_at),
        "Started": clock(job.started_at),
        "Finished": clock(job.finished_at),
        "Progress": as_json.get("progress"),
        "Metadata": as_json.get("metadata"),
        "Result": as_json.get("result"),
        "Error": job.error,
    }
    failures = (
        f"\nAttempt {each.attempt} failed at {clock(each.at)}:\n{(each.traceback or each.error).rstrip()}"
        for each in job.failures
    )
    output.report(shown, details(fields), *failures)
