"""Commands on the queue as a whole: status, health, maintenance, migration, and pausing."""

import asyncio
import sys
from collections.abc import Sequence
from functools import partial

import msgspec
import rich_click as click
from rich.text import Text

from litestar_queues import formatting, validation
from litestar_queues.cli.context import Failure, cli, open_service, with_output, with_service
from litestar_queues.cli.output import Output, details, state, table
from litestar_queues.errors import StoreError
from litestar_queues.formatting import age, suggestion
from litestar_queues.jobs.schedule_reports import OVERDUE_AFTER
from litestar_queues.jobs.states import ACTIVE, JobStatus
from litestar_queues.observability.health import unreachable
from litestar_queues.observability.problems import HealthReport
from litestar_queues.schedules.parsing import duration
from litestar_queues.service import QueueService
from litestar_queues.worker.maintenance import PHASES, PhaseSummary, QueueMaintenanceService


@cli.command()
@with_service
async def status(service: QueueService, output: Output) -> None:
    """Count the jobs, and list the queues and the live workers."""
    found = await service.get_statistics()
    where = {"store": service.store.database.label, "namespace": service.config.namespace}
    counts = ", ".join(f"{getattr(found, each):,} {each}" for each in JobStatus if getattr(found, each))
    queues = table(
        ("Queue", "State", *map(str.capitalize, ACTIVE), "Longest wait"),
        (
            (
                each.name,
                state("paused" if each.paused else "active"),
                *(f"{getattr(each, status):,}" for status in ACTIVE),
                age(each.oldest_due),
            )
            for each in found.queues
        ),
    )
    workers = table(
        ("Worker", "Queues", "Concurrency", "Up for"),
        (
            (f"{each.host}:{each.pid}", ", ".join(each.queues or ["all"]), each.concurrency, age(each.started_at))
            for each in found.workers
        ),
    )
    summary = {"Store": where["store"], "Namespace": where["namespace"], "Jobs": counts or "none"}
    output.report(
        where | msgspec.structs.asdict(found),
        details(summary | {"Workers": len(found.workers) or "none"}),
        *(part for each in (queues, workers) if each.row_count for part in (" ", each)),
    )


@cli.command()
@with_service
async def tasks(service: QueueService, output: Output) -> None:
    """List the tasks with their backlog and limits, and their rate, failures and run times over the last hour."""
    found = await service.get_task_statistics()
    rows = (
        (
            each.name,
            *(f"{getattr(each, status):,}" for status in (*ACTIVE, "completed", "failed")),
            f"{each.per_minute:,.1f}",
            *(None if seconds is None else formatting.duration(seconds) for seconds in (each.p50, each.p95)),
            "; ".join(each.limits),
        )
        for each in found
    )
    headings = ("Task", *map(str.capitalize, ACTIVE), "Completed", "Failed", "Per minute", "p50", "p95", "Limits")
    output.report(found, table(headings, rows) if found else "There are no tasks.")


@cli.command()
@click.option("--limit", type=int, default=20, show_default=True, help="How many to show.")
@with_service
async def partitions(service: QueueService, output: Output, limit: int) -> None:
    """List the busiest partitions, with their queued and running jobs."""
    found = await service.busiest_partitions(limit)
    rows = ((each.value, each.group, f"{each.queued:,}", f"{each.running:,}") for each in found)
    shown = table(("Partition", "Task or group", "Queued", "Running"), rows)
    output.report(found, shown if found else "No partition has active jobs.")


@cli.command()
@click.option(
    "--overdue-after",
    type=duration,
    default=f"{OVERDUE_AFTER / 60:g}m",
    show_default=True,
    help="How late a schedule or a dispatch may be.",
)
@with_output
def health(output: Output, overdue_after: float) -> None:
    """List what needs attention, and exit with 1 if anything does."""
    report = asyncio.run(_check_health(overdue_after))
    rows = ((Text(each.kind, style="red"), each.message) for each in report.problems)
    output.report(
        report,
        "The queue is healthy." if report.healthy else table(("Problem", "What to do"), rows),
        "There are more problems of these kinds." if report.truncated else None,
    )
    sys.exit(int(not report.healthy))


async def _check_health(overdue_after: float) -> HealthReport:
    try:
        async with open_service() as service:
            return await service.health(overdue_after=overdue_after)
    except StoreError as error:
        return unreachable(error)


@cli.command("run-maintenance")
@click.option("--phase", "phases", multiple=True, help=f"One of {', '.join(PHASES)}. Repeat it, or use commas.")
@click.option("--time-budget", type=duration, default="20s", show_default=True, help="Leave the rest after this long.")
@with_service
async def run_maintenance(service: QueueService, output: Output, phases: Sequence[str], time_budget: float) -> None:
    """Repair schedules, recover lost jobs and remove old records. Workers do this by themselves."""
    named = [phase for given in phases for phase in given.split(",")]
    report_maintenance(output, await QueueMaintenanceService(service, time_budget=time_budget).run(named or None))


def report_maintenance(output: Output, summaries: dict[str, PhaseSummary]) -> None:
    rows = (
        (phase, state("failed" if each.errors else "done" if each.finished else "unfinished"), each.changed)
        for phase, each in summaries.items()
    )
    output.report(summaries, table(("Phase", "Outcome", "Changed"), rows))
    if errors := [f"{phase}: {error}" for phase, each in summaries.items() for error in each.errors]:
        raise Failure("\n".join(errors))


@cli.command()
@partial(with_service, auto_migrate=True)
async def migrate(service: QueueService, output: Output) -> None:
    """Create the queue's tables, or bring them up to date."""
    store, version = service.store.database.label, service.store.schema.version
    output.report({"store": store, "version": version}, f"{store} is up to date, at schema version {version}.")


@cli.command()
@click.argument("queue")
@click.option("--force", is_flag=True, help="Pause it even if the name looks like a typo.")
@with_service
async def pause(service: QueueService, output: Output, queue: str, force: bool) -> None:
    """Keep workers from starting a queue's jobs. Running jobs finish."""
    queue = validation.name(queue, "A queue's name")
    if not force and (hint := await _typo_hint(service, queue)):
        raise Failure(f"No task or active job uses the queue {queue!r}.{hint} To pause it anyway, add --force.")
    changed = await service.pause_queue(queue)
    sentence = f"Paused the queue {queue!r}." if changed else f"The queue {queue!r} was already paused."
    output.report({"queue": queue, "paused": True, "changed": changed}, sentence)


@cli.command()
@click.argument("queue")
@with_service
async def resume(service: QueueService, output: Output, queue: str) -> None:
    """Let workers start a paused queue's jobs again."""
    queue = validation.name(queue, "A queue's name")
    if hint := await _typo_hint(service, queue):
        raise Failure(f"No queue named {queue!r} is paused.{hint}")
    changed = await service.resume_queue(queue)
    sentence = f"Resumed the queue {queue!r}." if changed else f"The queue {queue!r} was not paused."
    output.report({"queue": queue, "paused": False, "changed": changed}, sentence)


async def _typo_hint(service: QueueService, queue: str) -> str:
    """Queues need no declaring, so an unused name is taken for a typo only when a used one is near it."""
    known = {each.template.queue for each in service.tasks.by_name.values()}
    known.update(each.name for each in (await service.get_statistics()).queues)
    return "" if queue in known else suggestion(queue, known)
