"""``litestar queues health``: for a person, a cron job or a monitor's probe."""

import asyncio
import sys
from dataclasses import replace

import rich_click as click
from rich.text import Text

from litestar_queues.cli.context import current_app, json_option, plain_errors, plugin_of, require_shared_store
from litestar_queues.cli.output import own_output, table
from litestar_queues.errors import StoreError
from litestar_queues.jobs.schedule_reports import OVERDUE_AFTER
from litestar_queues.observability.health import unreachable
from litestar_queues.observability.problems import HealthReport
from litestar_queues.schedules.parsing import duration
from litestar_queues.service import QueueService


@click.command()
@click.option(
    "--overdue-after",
    type=duration,
    default=f"{OVERDUE_AFTER / 60:g}m",
    show_default=True,
    help="How late a schedule or a dispatch may be.",
)
@json_option
def health(overdue_after: float, as_json: bool) -> None:
    """List what needs attention, and exit with 1 if anything does."""
    with plain_errors(), own_output(as_json=as_json) as output:
        report = asyncio.run(_check(overdue_after))
        rows = ((Text(each.kind, style="red"), each.message) for each in report.problems)
        output.report(
            report,
            "The queue is healthy." if report.healthy else table(("Problem", "What to do"), rows),
            "There are more problems of these kinds." if report.truncated else None,
        )
    sys.exit(int(not report.healthy))


async def _check(overdue_after: float) -> HealthReport:
    try:
        async with QueueService(replace(plugin_of(current_app()).config, metrics=None)) as service:
            require_shared_store(service)
            return await service.health(overdue_after=overdue_after)
    except StoreError as error:
        return unreachable(error)
