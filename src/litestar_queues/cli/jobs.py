"""``litestar queues enqueue`` and ``litestar queues jobs``."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import rich_click as click

from litestar_queues.cli.context import Failure, WrongUse, cli, shared_options, with_service, without_none
from litestar_queues.cli.output import Output, details, progress, state, table
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import clock, suggestion
from litestar_queues.jobs.display import as_call, attempt_numbers
from litestar_queues.jobs.filters import JobFilter, read_filter
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.reports import Reason
from litestar_queues.jobs.selections import Selection
from litestar_queues.jobs.states import ACTIVE, RETRIABLE, JobStatus
from litestar_queues.jobs.steps import StepPage
from litestar_queues.schedules import parsing
from litestar_queues.service import QueueService
from litestar_queues.tasks.typed_arguments import call_of

_LONGEST_IN_A_LIST = 60


def _only_value(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1:
        raise click.BadParameter("It takes one value. Run the command once for each.")
    return values[0] if values else None


# Click would keep the last value of an option that is given twice.
_filter = partial(click.option, multiple=True, callback=_only_value)
_filters = shared_options(
    _filter("--search", help="An id, NAME=VALUE, or part of an argument, a key or an error."),
    _filter("--task", "task_name", help="Only jobs of this task."),
    _filter("--status", help=f"Only jobs that are {', '.join(JobStatus)}."),
    _filter("--queue", help="Only jobs in this queue."),
    _filter("--key", help="Only jobs with this key."),
    _filter("--partition", metavar="VALUE", help="Only jobs of this partition."),
    _filter("--schedule", "schedule_name", help="Only jobs of this schedule."),
    _filter("--error", help="Only failed jobs whose error starts with this."),
    _filter("--parent", metavar="ID", help="Only the children of this job."),
    _filter("--cause", help="Only failed jobs of this cause, as `jobs failures` names it."),
    _filter("--since", metavar="TIME", help="Only jobs created from then on: a date, a UTC time or '2h ago'."),
    _filter("--until", metavar="TIME", help="Only jobs created up to then."),
    _filter("--finished-since", metavar="TIME", help="Only jobs that ended from then on."),
    _filter("--finished-until", metavar="TIME", help="Only jobs that ended up to then."),
)


@cli.command()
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
@with_service
async def enqueue(
    service: QueueService, output: Output, task: str, arguments: Sequence[str], wait: bool, **options: Any
) -> None:
    """Store a job. Each argument is VALUE or NAME=VALUE, as text or JSON."""
    options["run_at"] = parsing.moment(options.pop("at"), "--at")
    found = service.tasks.resolve(task).using(**without_none(options))
    args, kwargs = call_of(found, arguments)
    job = await service.enqueue(found, *args, **kwargs)
    if not wait:
        due = f"due at {clock(job.record.scheduled_at)}" if job.status == JobStatus.SCHEDULED else job.status
        note = None if job.created else "It already had this key, so no job was stored and its arguments stay."
        output.report(
            job.record.to_dict() | {"created": job.created}, f"Job {job.id} of {found.name!r} is {due}.", note
        )
        return
    with progress(f"Waiting for job {job.id}"):
        await job.wait()
    _show(output, (await job.refresh()).record, [])
    if job.status != JobStatus.COMPLETED:
        raise Failure(f"Job {job.id} did not complete: it ended as {job.status}.")


@cli.group()
def jobs() -> None:
    """List, inspect, retry and cancel jobs."""


@jobs.command("list")
@_filters
@click.option("--limit", type=int, default=20, show_default=True, help="How many to show.")
@click.option("--before", metavar="ID", help="Only jobs older than this one, for the next page.")
@with_service
async def list_jobs(service: QueueService, output: Output, limit: int, before: str | None, **given: Any) -> None:
    """List jobs, newest first."""
    match = _match(given)
    page = await service.list_jobs(limit=limit, before=before, **match)
    shown = [job.to_dict() for job in page]
    rows = (
        (job.id, job.task_name, state(job.status), job.queue, clock(job.scheduled_at), *_gists(each))
        for job, each in zip(page, shown, strict=True)
    )
    headings = ("Id", "Task", "Status", "Queue", "Due", "Arguments", "Error")
    more = f"Looked back as far as job {page.next_before}. To go on" if len(page) < limit else "For the next page"
    output.report(
        {"jobs": shown, "next_before": page.next_before},
        table(headings, rows) if page else _no_match(service, match),
        f"{more}, add --before {page.next_before}." if page.next_before else None,
    )


@jobs.command()
@_filters
@with_service
async def failures(service: QueueService, output: Output, **given: Any) -> None:
    """Group the failed jobs by task and cause."""
    groups = await service.failure_groups(**_match(given))
    rows = ((f"{each.size:,}", each.task_name, clock(each.latest_at), each.cause) for each in groups)
    output.report(
        [each._asdict() for each in groups],
        table(("Jobs", "Task", "Latest", "Cause"), rows) if groups else "No failed jobs match.",
    )


@jobs.command()
@click.argument("job_id", metavar="ID")
@with_service
async def show(service: QueueService, output: Output, job_id: str) -> None:
    """Show a job, with why it is not running and the traceback of each failed attempt."""
    _show(output, await _require(service, job_id), await service.explain_job(job_id))


@jobs.command()
@click.argument("job_id", metavar="ID")
@click.argument("name")
@click.argument("value", default="null")
@with_service
async def signal(service: QueueService, output: Output, job_id: str, name: str, value: str) -> None:
    """Send a workflow a signal. VALUE is JSON, or else text."""
    job, sent = await _require(service, job_id), value
    expects_text = any((each.name, each.expects) == (name.strip(), "str") for each in job.waiting_for)
    if not expects_text or value.startswith('"'):
        with suppress(msgspec.DecodeError):
            sent = msgspec.json.decode(value)
    if not await service.send_signal(job.id, name, sent):
        raise Failure(f"Job {job.id} is {(await _require(service, job_id)).status}, so it takes no more signals.")
    output.report({"sent": True}, f"Sent {name!r} to job {job.id}.")


@jobs.command()
@click.argument("ids", nargs=-1)
@_filters
@click.option("--all", "everything", is_flag=True, help="Every failed, cancelled and expired job.")
@with_service
async def retry(service: QueueService, output: Output, **given: Any) -> None:
    """Run failed, cancelled or expired jobs again, by id or by filter."""
    await _change(service, output, "retried", **given)


@jobs.command()
@click.argument("ids", nargs=-1)
@_filters
@click.option("--all", "everything", is_flag=True, help="Every waiting and running job.")
@with_service
async def cancel(service: QueueService, output: Output, **given: Any) -> None:
    """Cancel waiting or running jobs, by id or by filter."""
    await _change(service, output, "cancelled", **given)


async def _change(
    service: QueueService, output: Output, done: str, *, ids: Sequence[str], everything: bool, **given: Any
) -> None:
    change, applies_to, kinds = {
        "retried": (service.retry_selected, RETRIABLE, "failed, cancelled and expired"),
        "cancelled": (service.cancel_selected, ACTIVE, "waiting and running"),
    }[done]
    match, refused = _match(given), []
    if [bool(ids), bool(match), everything].count(True) != 1:
        raise WrongUse("Say which jobs in exactly one way: by their ids, by filters such as --task, or with --all.")
    if ids:
        named = {job.id: job for job in [await _require(service, each) for each in ids]}
        refused = [job for job in named.values() if job.status not in applies_to]
        selection = Selection([job.id for job in named.values() if job not in refused], await service.insights.now())
    else:
        selection = await service.select_jobs(**match)
    with progress("Working", len(selection.ids)) as advance:
        changes = await change(selection, on_progress=advance)
    others = {name: count for name, count in msgspec.structs.asdict(changes).items() if count and name != "changed"}
    note = None if ids or selection.ids else _no_match(service, match)
    output.report({done: changes.changed + changes.stopping} | others, changes.describe(done), note)
    if refused:
        raise Failure(
            "\n".join(f"Job {job.id} is {job.status}, and only {kinds} jobs can be {done}." for job in refused)
        )


def _match(given: dict[str, str | None]) -> JobFilter:
    match, mistakes = read_filter(without_none(given), lambda name: f"--{name.replace('_', '-')}")
    if mistakes:
        raise ConfigurationError("\n".join(mistakes.values()))
    return match


def _no_match(service: QueueService, match: JobFilter) -> str:
    name = match.get("task_name")
    is_unknown = name and name not in service.tasks.by_name
    return f"No jobs match.{suggestion(str(name), service.tasks.by_name) if is_unknown else ''}"


async def _require(service: QueueService, job_id: str) -> QueuedTaskRecord:
    if job := await service.get_job(job_id):
        return job
    raise Failure(f"There is no job {job_id.strip()}. Its record may have passed its retention.")


def _gists(shown: dict[str, Any]) -> list[str]:
    texts = as_call(shown["arguments"]), (shown["error"] or "").partition("\n")[0]
    return [text if len(text) <= _LONGEST_IN_A_LIST else f"{text[:_LONGEST_IN_A_LIST]}..." for text in texts]


def _show(output: Output, job: QueuedTaskRecord, reasons: list[Reason]) -> None:
    shown, steps = job.to_dict(), job.steps or StepPage([], 0)
    as_json = {name: msgspec.json.encode(value).decode() for name, value in shown.items() if value not in (None, {})}
    fields = {
        "Job": job.id,
        "Task": job.task_name,
        "Status": state(job.status),
        "Why": " ".join(each.message for each in reasons) or None,
        "Arguments": as_json.get("arguments"),
        "Queue": job.queue,
        "Priority": job.priority or None,
        "Key": shown["key"],
        "Partition": job.partition,
        "Parent": job.parent_id,
        "Steps": f"{steps.total:,}, of which the latest follow" if steps.total > len(steps) else None,
        "Schedule": job.schedule_name,
        "Retries": f"{job.retry_count} of {allowed}" if (allowed := max(job.max_retries, job.retry_count)) else None,
        "Created": clock(job.created_at),
        "Due": clock(job.scheduled_at),
        "Expires": clock(job.expires_at),
        "Started": clock(job.started_at),
        "Finished": clock(job.finished_at),
        "Progress": as_json.get("progress"),
        "Metadata": as_json.get("metadata"),
        "Result": as_json.get("result"),
        "Error": shown["error"],
    }
    attempts = (
        f"\nAttempt {number} failed at {clock(each.at)}:\n{(text['traceback'] or text['error']).rstrip()}"
        for number, each, text in zip(attempt_numbers(job.failures), job.failures, shown["failures"], strict=True)
    )
    rows = (
        (each.number, each.kind, each.name, state(each.status), clock(each.started_at), each.note) for each in steps
    )
    journal = table(("Step", "Kind", "Name", "Status", "Started", "Note"), rows) if steps else None
    output.report(shown | {"reasons": reasons, "steps": steps.items}, details(fields), journal, *attempts)
