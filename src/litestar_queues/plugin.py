"""The Litestar plugin: it opens the service with the app, injects it, and runs a worker beside the web server."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from litestar import Litestar
from litestar.config.app import AppConfig
from litestar.di import Provide
from litestar.plugins import CLIPlugin, InitPlugin
from litestar.types import ASGIApp, Receive, Scope, Send

from litestar_queues.config.cloud import CloudTasksConfig
from litestar_queues.config.dashboard import check_dashboards
from litestar_queues.config.queue import QueueConfig
from litestar_queues.encoding.signature import signature_namespace
from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.results import TaskResult, TaskResults
from litestar_queues.service import QueueService
from litestar_queues.tasks.context import active_service
from litestar_queues.worker.execution.dependencies import Injector
from litestar_queues.worker.signals import StopSignals
from litestar_queues.worker.worker import Worker

if TYPE_CHECKING:
    from click import Group

    from litestar_queues.web.endpoints import Endpoints

logger = logging.getLogger(__name__)


class QueuePlugin(InitPlugin, CLIPlugin):
    """Gives an app the dependency ``queue_service``, a worker, and the ``litestar queues`` commands.

    The service is open from before the app's own lifespans until after its shutdown hooks, so all of them can
    enqueue. Jobs run only while everything else is up: after the start-up hooks, and until the first lifespan ends.
    """

    def __init__(self, config: QueueConfig | None = None) -> None:
        self.service = QueueService(config)
        self.config = self.service.config
        self._runs_worker = self.config.runs_worker_in_app
        self._opened = AsyncExitStack()
        self._serving = AsyncExitStack()
        self._worker = AsyncExitStack()
        self._endpoints: Endpoints | None = None

    def on_app_init(self, app_config: AppConfig) -> AppConfig:
        app_config.dependencies = {**app_config.dependencies, "queue_service": Provide(self._provide_service)}
        app_config.signature_types = [*app_config.signature_types, QueueService, QueuedTaskRecord, TaskResult]
        app_config.type_encoders = {
            QueuedTaskRecord: QueuedTaskRecord.summary,
            TaskResult: lambda result: result.record.summary(),
            TaskResults: list,
            **(app_config.type_encoders or {}),
        }
        app_config.middleware.insert(0, self._bind_service)
        app_config.lifespan.insert(0, self._open_service)
        # Other plugins add plugins in turn, as SQLAlchemyPlugin does. Waiting two rounds puts the worker inside them.
        app_config.plugins.append(_Later(lambda later: later.plugins.append(_Later(self._add_last_hooks))))
        return app_config

    def on_cli_init(self, cli: "Group") -> None:
        from litestar_queues.cli import queues

        cli.add_command(queues)

    @asynccontextmanager
    async def without_worker(self, app: Litestar) -> AsyncIterator[QueueService]:
        """Run the app's lifespan with no server and no worker of its own, for a caller that runs the jobs itself."""
        self._runs_worker, failure = False, None
        try:
            async with app.lifespan():
                try:
                    yield self.service
                except Exception as error:  # The lifespan would wrap it in an ExceptionGroup.
                    failure = error
        finally:
            self._runs_worker = self.config.runs_worker_in_app
        if failure:
            raise failure

    async def stop_worker(self) -> None:
        """Stop the worker inside the running app, if there is one. The app goes on."""
        await self._worker.aclose()

    def _add_last_hooks(self, app_config: AppConfig) -> None:
        signature_namespace.update({each.__name__: each for each in app_config.signature_types})
        signature_namespace.update(app_config.signature_namespace)
        if isinstance(self.config.cloud, CloudTasksConfig):
            self.config.cloud.check_endpoints(self.config.endpoints)
        if self.config.endpoints:
            from litestar_queues.web.endpoints import Endpoints

            self._endpoints = Endpoints(self.service, self.config.endpoints)
            self._endpoints.mount(app_config)
        for dashboard in check_dashboards(self.config.dashboard):
            if not find_spec("jinja2"):
                raise ConfigurationError("dashboard= needs Jinja: install litestar-queues with [dashboard].")
            from litestar_queues.web.dashboard.routes import dashboard_router

            router = dashboard_router(self.service, dashboard)
            app_config.route_handlers = [*app_config.route_handlers, router]
        app_config.on_startup.append(self._start)
        app_config.lifespan.append(self._serving)
        app_config.on_shutdown.append(self._opened.aclose)

    async def _provide_service(self) -> QueueService:
        return self.service

    def _bind_service(self, app: ASGIApp) -> ASGIApp:
        async def with_service(scope: Scope, receive: Receive, send: Send) -> None:
            token = active_service.set(self.service)
            try:
                await app(scope, receive, send)
            finally:
                active_service.reset(token)

        return with_service

    @asynccontextmanager
    async def _open_service(self, app: Litestar) -> AsyncIterator[None]:
        await self._opened.enter_async_context(self.service)
        yield

    async def _start(self, app: Litestar) -> None:
        # The server ends the lifespan only after its last request, and an event stream may never finish.
        loop, watchers = self.service.loop, self.service.store.watchers
        self._serving.enter_context(StopSignals(lambda _: loop.call_soon_threadsafe(watchers.end_streams)))
        if self._endpoints:
            await self._serving.enter_async_context(self._endpoints.serving(app))
        if self.service.dispatcher:
            await self.service.dispatcher.arm_maintenance()
        if self._runs_worker:
            self._serving.push_async_callback(self.stop_worker)
            worker = Worker(self.service, app=app)
            self._worker.enter_context(StopSignals(lambda _: loop.call_soon_threadsafe(worker.stop))).guard()
            await self._worker.enter_async_context(worker)
            return
        Injector(self.service, app).check(self.service.tasks.by_name.values())
        logger.info("The queue is in %s.", self.service.store.database.label)
        await self.service.declare_at_start()


class _Later(InitPlugin):
    """Edits the app's config after the plugins that are listed so far."""

    def __init__(self, edit: Callable[[AppConfig], None]) -> None:
        self._edit = edit

    def on_app_init(self, app_config: AppConfig) -> AppConfig:
        self._edit(app_config)
        return app_config
