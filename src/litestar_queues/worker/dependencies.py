"""Filling a task's ``NamedDependency`` parameters from the app's own providers, with no request."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from litestar.constants import RESERVED_KWARGS
from litestar.di import Provide
from litestar.params import KwargDefinition
from litestar.types import Empty
from litestar.utils.sync import AsyncCallable

from litestar_queues import values
from litestar_queues.errors import ConfigurationError
from litestar_queues.service import QueueService
from litestar_queues.tasks.definition import Task

if TYPE_CHECKING:
    from litestar import Litestar

T = TypeVar("T")


class Injector:
    def __init__(self, service: QueueService, app: "Litestar | None") -> None:
        self._given: dict[str, Any] = {"queue_service": service} | ({"state": app.state} if app else {})
        declared = app.dependencies if app else {}
        self._providers = {
            name: each if isinstance(each, Provide) else Provide(each) for name, each in declared.items()
        }
        self._needs = cache(self._find_needs)

    def check(self, tasks: Iterable[Task[..., Any]]) -> None:
        """Raise if a task has a dependency that cannot be filled."""
        for task in tasks:
            for name in task.signature.dependencies:
                self._check(name, [f"Task {task.name!r}"])

    async def call(self, names: Sequence[str], work: Callable[[dict[str, Any]], Awaitable[T]]) -> T:
        """Do work with dependencies, then clean them up. Sessions commit if it succeeds, and otherwise roll back."""
        made = dict(self._given)
        async with AsyncExitStack() as cleanup:
            return await work({name: await self._make(name, made, cleanup) for name in names})

    def _check(self, name: str, path: list[str]) -> None:
        if name in self._given:
            return
        chain = ", which needs ".join([*path[1:], repr(name)])
        if repr(name) in path:
            raise ConfigurationError(f"{path[0]} needs {chain}. Break the circle.")
        if name in RESERVED_KWARGS:
            raise ConfigurationError(
                f"{path[0]} needs {chain}, but a job has no request. Pass what the task needs as an argument."
            )
        if name not in self._providers:
            hint = values.suggestion(name, [*self._given, *self._providers])
            raise ConfigurationError(
                f"{path[0]} needs {chain}, which the app does not provide outside a request.{hint} "
                "Tasks can use what is in Litestar(dependencies=...)."
            )
        for need in self._needs(name)[0]:
            self._check(need, [*path, repr(name)])

    def _find_needs(self, name: str) -> tuple[list[str], dict[str, Any]]:
        """Return the dependencies of a provider, and defaults for what a request would otherwise give it."""
        function = self._providers[name].dependency
        needs: list[str] = []
        defaults: dict[str, Any] = {}
        if _session_config(function):
            return needs, defaults
        unwrapped = function.func if isinstance(function, AsyncCallable) else function
        for each in inspect.signature(unwrapped).parameters.values():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            default = each.default.default if isinstance(each.default, KwargDefinition) else each.default
            if each.name in self._given or each.name in self._providers or default is each.empty or default is Empty:
                needs.append(each.name)
            else:
                defaults[each.name] = default
        return needs, defaults

    async def _make(self, name: str, made: dict[str, Any], cleanup: AsyncExitStack) -> Any:
        if name in made:
            return made[name]
        self._check(name, ["A task"])
        provider = self._providers[name]
        if config := _session_config(provider.dependency):
            made[name] = await cleanup.enter_async_context(_transaction(config))
            return made[name]
        needs, defaults = self._needs(name)
        value = await provider(**defaults, **{need: await self._make(need, made, cleanup) for need in needs})
        if provider.has_async_generator_dependency:
            made[name] = await cleanup.enter_async_context(_never_swallowing(asynccontextmanager(lambda: value)()))
        elif provider.has_sync_generator_dependency:
            made[name] = await cleanup.enter_async_context(_never_swallowing(contextmanager(lambda: value)()))
        else:
            made[name] = value
        return made[name]


def _session_config(provider: Callable[..., Any]) -> Any:
    """Return the advanced-alchemy config whose session a provider gives. Its own provider is tied to a request."""
    config = getattr(provider, "__self__", None)
    return config if config is not None and provider == getattr(config, "provide_session", None) else None


@asynccontextmanager
async def _never_swallowing(provided: Any) -> AsyncIterator[Any]:
    """Let a provider see a failure but not hide it, or the session that it wraps would commit."""
    async with AsyncExitStack() as own:
        is_async = isinstance(provided, AbstractAsyncContextManager)
        value = await own.enter_async_context(provided) if is_async else own.enter_context(provided)
        try:
            yield value
            return
        except BaseException as error:
            failure = error
            raise
    raise failure


@asynccontextmanager
async def _transaction(config: Any) -> AsyncIterator[Any]:
    session = config.create_session_maker()()

    def finish(step: Callable[[], Any]) -> Awaitable[Any]:
        return step() if inspect.iscoroutinefunction(step) else asyncio.to_thread(step)

    try:
        yield session
        await finish(session.commit)
    finally:
        await finish(session.close)
