"""What every command needs: the app's queue, an event loop, and errors as sentences with an exit code."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import reduce, wraps
from typing import Any, Protocol, cast, runtime_checkable

import rich_click as click
from click import get_current_context
from litestar import Litestar

from litestar_queues.cli.output import Output, lines, own_output
from litestar_queues.config.queue import QueueConfig
from litestar_queues.errors import ConfigurationError, PayloadError, QueueError
from litestar_queues.service import QueueService

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")


@click.group("queues")
def cli() -> None:
    """Run and manage background jobs and schedules."""


@runtime_checkable
class Plugin(Protocol):
    """What commands use of ``QueuePlugin``, which imports them."""

    config: QueueConfig
    service: QueueService

    def without_worker(self, app: Litestar) -> AbstractAsyncContextManager[QueueService]: ...


class Failure(click.ClickException):
    """Ends a command with a message and exit code 1."""

    def __init__(self, message: str) -> None:
        super().__init__(lines(message).plain)


class WrongUse(Failure):
    """Ends a command with a message and exit code 2."""

    exit_code = 2


def shared_options(*each: Decorator) -> Decorator:
    """Join options that several commands take into one decorator."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(each), command)


def without_none(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were given."""
    return {name: value for name, value in options.items() if value is not None}


def environment() -> Any:
    """Return what Litestar's own command found: the ``app``, its ``app_path``, and ``is_app_factory``."""
    context = get_current_context()
    if callable(context.obj):  # After the first command in a process, Litestar loads the app only on demand.
        context.obj = context.obj()
    return context.obj


def current_app() -> Litestar:
    return cast("Litestar", environment().app)


def plugin_of(app: Litestar) -> Plugin:
    return next(each for each in app.plugins.cli if isinstance(each, Plugin))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the queue's own errors, even from inside a lifespan's exception group, into messages."""
    try:
        yield
    except (QueueError, ExceptionGroup) as raised:
        error: Exception = raised
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if not isinstance(error, QueueError):
            raise
        raise (WrongUse if isinstance(error, ConfigurationError | PayloadError) else Failure)(str(error)) from None


def require_shared_store(service: QueueService) -> None:
    if service.store.database.is_private:
        raise ConfigurationError(
            "This app's queue is in memory, where no other process can reach it. "
            "Set queue_backend= to a SQLite file or to PostgreSQL."
        )


@asynccontextmanager
async def open_service(**settings: Any) -> AsyncIterator[QueueService]:
    """Open the app's queue without the app's lifespan. ``settings`` override those of its ``QueueConfig``."""
    async with QueueService(replace(plugin_of(current_app()).config, metrics=None, **settings)) as service:
        require_shared_store(service)
        yield service


def with_output(command: Callable[..., None]) -> Callable[..., None]:
    """Make ``def command(output, ...)`` a command's callback, and give it ``--json``."""

    @json_option
    @wraps(command)
    def callback(as_json: bool, **parameters: Any) -> None:
        with plain_errors(), own_output(as_json=as_json) as output:
            command(output, **parameters)

    return callback


def with_service(command: Callable[..., Awaitable[None]], **settings: Any) -> Callable[..., None]:
    """Do the same for ``async def command(service, output, ...)``."""

    async def run(output: Output, **parameters: Any) -> None:
        async with open_service(**settings) as service:
            await command(service, output, **parameters)

    return with_output(wraps(command)(lambda output, **parameters: asyncio.run(run(output, **parameters))))
