"""Filling a task's ``NamedDependency`` parameters from the app's own providers, with no request."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import cache, lru_cache, partial
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

import msgspec
from advanced_alchemy.config.common import GenericSQLAlchemyConfig
from litestar import Litestar
from litestar.constants import RESERVED_KWARGS
from litestar.di import Provide
from litestar.serialization import default_deserializer
from litestar.utils.helpers import unwrap_partial
from litestar.utils.signature import get_fn_type_hints
from litestar.utils.sync import AsyncCallable
from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session

from litestar_queues.encoding.needs import Need, need_of
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import suggestion
from litestar_queues.service import QueueService
from litestar_queues.store.db.location import guard_if_shared
from litestar_queues.store.db.session_connections import follow_connections
from litestar_queues.store.db.sessions import call_on, sync_side_of
from litestar_queues.tasks.definition import Task
from litestar_queues.worker.execution.app_engines import prepare_for_jobs
from litestar_queues.worker.execution.outages import is_in_doubt

T = TypeVar("T")


class _Cleanup(NamedTuple):
    generators: AsyncExitStack
    closing: AsyncExitStack
    sessions: list[Any]


class Injector:
    """Gives a task what a handler with the same parameters would get."""

    def __init__(self, service: QueueService, app: Litestar | None) -> None:
        self._service = service
        self._app = app
        self._given: dict[str, Any] = {"queue_service": service} | ({"state": app.state} if app else {})
        self._providers = providers_of(app) if app else {}
        self._needs = cache(self._find_needs)
        self._prepare_once = lru_cache(self._prepare)

    def check(self, tasks: Iterable[Task[..., Any]]) -> None:
        """Raise if a task has a dependency that cannot be filled."""
        for task in tasks:
            self._check(task.signature.dependencies, [f"Task {task.name!r}"])

    async def call(
        self,
        needs: Mapping[str, Need],
        work: Callable[[dict[str, Any]], Awaitable[T]],
        commit: Callable[[Sequence[Any], T], Awaitable[None]] | None = None,
        sessions: list[Any] | None = None,
    ) -> T:
        """Do work with dependencies, then clean them up. If all that succeeds, sessions commit, and else roll back.

        The sessions are added to ``sessions`` as they are made.
        """
        self._check(needs, ["A task"])
        async with AsyncExitStack() as closing:
            async with AsyncExitStack() as generators:
                cleanup = _Cleanup(generators, closing, [] if sessions is None else sessions)
                result = await work(await self._fill(needs, dict(self._given), cleanup))
            # Last, because a commit may end the job, and then nothing that was left undone would be tried again.
            if cleanup.sessions:
                await (commit or _commit_each)(cleanup.sessions, result)
            return result

    def _check(self, needs: Mapping[str, Need], path: list[str]) -> None:
        for name, need in needs.items():
            if name in self._given or (name not in self._providers and need.has_default):
                continue
            chain = ", which needs ".join([*path[1:], repr(name)])
            if repr(name) in path:
                raise ConfigurationError(f"{path[0]} needs {chain}. Break the circle.")
            if name in RESERVED_KWARGS:
                raise ConfigurationError(
                    f"{path[0]} needs {chain}, but a job has no request. Pass what the task needs as an argument."
                )
            if name not in self._providers:
                hint = suggestion(name, [*self._given, *self._providers])
                raise ConfigurationError(
                    f"{path[0]} needs {chain}, which the app does not provide outside a request.{hint} "
                    "Tasks can use what is in Litestar(dependencies=...)."
                )
            self._check(self._needs(name), [*path, repr(name)])

    def _find_needs(self, name: str) -> dict[str, Need]:
        """Return what a provider must be given. What a request would give it has its default."""
        assert self._app is not None
        function, hints = function_of(self._providers[name]), {}
        with suppress(NameError):  # Litestar refuses such a provider itself, if the app has any handler.
            hints = get_fn_type_hints(unwrap_partial(function), self._app.signature_namespace)
        needs = {}
        for each in inspect.signature(function).parameters.values():
            need = need_of(each, hints.get(each.name, each.annotation))
            if not need.has_default and (app_wide := self._app.parameters.get(each.name)):
                need = need._replace(default=app_wide.default)
            fills_itself = need.default is each.default and each.name not in self._given | self._providers
            if not fills_itself and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                needs[each.name] = need
        if "scope" in needs and _session_config(function):
            needs["scope"] = Need(None, default={})
        return needs

    async def _fill(self, needs: Mapping[str, Need], made: dict[str, Any], cleanup: _Cleanup) -> dict[str, Any]:
        filled = {}
        for name, need in needs.items():
            if name not in made and name in self._providers:
                made[name] = await self._make(name, made, cleanup)
            filled[name] = self._convert(made[name], need.kind) if name in made else need.default
        return filled

    async def _make(self, name: str, made: dict[str, Any], cleanup: _Cleanup) -> Any:
        provider = self._providers[name]
        arguments = await self._fill(self._needs(name), made, cleanup)
        if config := _session_config(function_of(provider)):
            # It keeps the session in the request's scope, and finds its maker in what the app's lifespan has stored.
            if config.session_maker_app_state_key not in made["state"]:
                config.update_app_state(self._app)
            own_scope: dict[str, Any] = {"scope": {}} if "scope" in arguments else {}
            session = await provider(**arguments | own_scope)
            cleanup.sessions.append(session)
            self._adopt(sync_side_of(session))
            cleanup.closing.push_async_exit(partial(_close, session))
            return session
        value = await provider(**arguments)
        if not (provider.has_async_generator_dependency or provider.has_sync_generator_dependency):
            return value
        first = await anext(value) if provider.has_async_generator_dependency else next(value)
        cleanup.generators.push_async_exit(partial(_resume, value))
        return first

    def _adopt(self, session: Session) -> None:
        """Only a session's own choices show all its engines, which may be several or a replica's."""
        choose = session.get_bind

        def get_bind(*args: Any, **kwargs: Any) -> Engine | Connection:
            self._prepare_once((bind := choose(*args, **kwargs)).engine)
            return bind

        if session.bind:  # Here on the loop, so that the threads of sync tasks do not race to do it.
            self._prepare_once(session.bind.engine)
        vars(session)["get_bind"] = get_bind
        follow_connections(session)

    def _prepare(self, engine: Engine) -> None:
        guard_if_shared(engine, self._service.store.direct)
        prepare_for_jobs(engine)

    def _convert(self, value: Any, kind: type | None) -> Any:
        """Make a value the class that is asked for, as Litestar does. One that cannot be, such as a fake, stays."""
        with suppress(TypeError, msgspec.ValidationError):
            if kind and not isinstance(value, kind):
                decode = partial(default_deserializer, type_decoders=self._app.type_decoders if self._app else None)
                return msgspec.convert(value, kind, strict=False, dec_hook=decode, str_keys=True)
        return value


def providers_of(app: Litestar) -> dict[str, Provide]:
    return {name: each if isinstance(each, Provide) else Provide(each) for name, each in app.dependencies.items()}


def function_of(provider: Provide) -> Callable[..., Any]:
    function = provider.dependency
    return function.func if isinstance(function, AsyncCallable) else function


def _session_config(function: Callable[..., Any]) -> Any:
    """Return the advanced-alchemy config whose session a provider gives, if it is such a provider."""
    config = getattr(function, "__self__", None)
    is_alchemy = isinstance(config, GenericSQLAlchemyConfig)
    return config if is_alchemy and function == getattr(config, "provide_session", None) else None


async def _resume(
    generator: AsyncGenerator[Any, None] | Generator[Any, None, None],
    kind: type[BaseException] | None,
    error: BaseException | None,
    traceback: TracebackType | None,
) -> None:
    """Run a provider's clean-up. It sees a failure but cannot hide it, or the session that it wraps would commit."""
    try:
        if isinstance(generator, AsyncGenerator):
            await (anext(generator, None) if error is None else generator.athrow(error))
        elif error is None:
            await asyncio.to_thread(next, generator, None)
        else:
            generator.throw(error)
    except BaseException as raised:
        if raised is error:
            raised.__traceback__ = traceback
        elif not isinstance(raised, StopIteration | StopAsyncIteration):
            raise


async def _close(session: Any, kind: type[BaseException] | None, *_: object) -> None:
    try:
        try:
            # After a failed commit, closing alone leaves SQLite's transaction open.
            if kind and not session.is_active:
                await call_on(session.rollback)
        finally:
            await call_on(session.close)
    except Exception as error:
        if not is_in_doubt(error):  # A lost connection has rolled back, and must not hide what the task raised.
            raise


async def _commit_each(sessions: Sequence[Any], result: object) -> None:
    for session in sessions:
        await call_on(session.commit)
