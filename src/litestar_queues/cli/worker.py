"""``litestar queues worker``: a worker in this process, or several under a supervisor."""

import asyncio
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial

import rich_click as click

from litestar_queues.cli.context import cli, current_app, environment, plain_errors, plugin_of, require_shared_store
from litestar_queues.cli.metrics import serve_metrics, turn_on_metrics
from litestar_queues.cli.process import WorkerProcess
from litestar_queues.service import QueueService
from litestar_queues.worker.supervisor import Supervisor
from litestar_queues.worker.worker import Worker


@cli.command()
@click.option("--queue", "-q", "queues", multiple=True, help="Serve only this queue. Repeat it, or use commas.")
@click.option("--concurrency", "-c", type=click.IntRange(1, 100_000), help="Jobs at a time in each process.")
@click.option("--processes", "-p", type=click.IntRange(1, 1000), help="Run this many, and restart any that dies.")
@click.option("--burst", is_flag=True, help="Exit once nothing is due.")
@click.option("--metrics-port", type=click.IntRange(1, 65_535), help="Serve Prometheus metrics on this port.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True, help="The address of the metrics port.")
def worker(
    queues: Sequence[str],
    concurrency: int | None,
    processes: int | None,
    burst: bool,
    metrics_port: int | None,
    metrics_host: str,
) -> None:
    """Run jobs and schedules until SIGTERM or Ctrl-C."""
    names = [name for given in queues for name in given.split(",")]
    make_worker = partial(Worker, queues=names, concurrency=concurrency, burst=burst)
    app = current_app()
    service = plugin_of(app).service
    with plain_errors():
        if processes is None:
            with serve_metrics(service.config, metrics_host, metrics_port, of_children=False):
                WorkerProcess(app, make_worker(service, app=app)).run()
            return
        asyncio.run(_check_once_for_all(service, make_worker))
        found, grace = environment(), service.config.worker.shutdown_grace
        child = partial(_run_child, found.app_path, found.is_app_factory, bool(metrics_port), make_worker)
        with serve_metrics(service.config, metrics_host, metrics_port, of_children=True) as on_exit:
            sys.exit(Supervisor(child, processes, restart=not burst, grace=grace, on_exit=on_exit).run())


async def _check_once_for_all(service: QueueService, make_worker: partial[Worker]) -> None:
    """Refuse bad options and an unfit store in the parent, or each child would."""
    make_worker(service)
    async with service:
        require_shared_store(service)


def _run_child(
    app_path: str, is_app_factory: bool, has_metrics: bool, make_worker: partial[Worker], on_started: Callable[[], None]
) -> None:
    """A supervised process loads the app for itself."""
    found = pkgutil.resolve_name(app_path)
    try:
        with plain_errors():
            app = found() if is_app_factory else found
            if has_metrics:
                turn_on_metrics(plugin_of(app).config)
            WorkerProcess(app, make_worker(plugin_of(app).service, app=app), on_started).run()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
