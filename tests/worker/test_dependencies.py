"""A dependency is the same in a handler and in a job. Each case runs one function as both."""

import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import httpx
import msgspec
import pytest
from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig, SQLAlchemyPlugin
from litestar import Litestar, get
from litestar.datastructures import State
from litestar.di import NamedDependency, Provide
from litestar.params import Dependency, FromQuery, Parameter, SkipValidation
from litestar.types import Scope
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import QueueConfig, QueuePlugin, task
from litestar_queues.testing import QueueTester
from tests.support.queue import async_url, run_sql

# Litestar still takes the older ways to mark a dependency.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


async def in_both(function, *, plugins=(), **settings):
    """Return what a function gives as a handler, having checked that it gives the same as a task."""
    as_task = task("probe")(function)
    plugin = QueuePlugin(QueueConfig(queue_backend="memory"))
    app = Litestar([get("/")(function)], plugins=[plugin, *plugins], logging_config=None, debug=True, **settings)
    async with QueueTester(app) as queue, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        answer = await client.get("http://app/")
        await as_task.enqueue()
        [job] = await queue.run_due()
    assert answer.status_code == 200, answer.text
    assert (job.error, job.result) == (None, answer.text)
    return answer.text


async def show(value: NamedDependency[SkipValidation[object]]) -> str:
    return repr(value)


class ShopState(State):
    def greeting(self):
        return f"Welcome to {self.name}"


class Sessions:
    async def provide_session(self) -> str:
        return "not advanced-alchemy's"


class Struct(msgspec.Struct):
    size: int = 5


@dataclass
class Data:
    size: int = 5


class Counter:
    async def __call__(self, start: FromQuery[int] = 4) -> int:
        return start


async def from_state(state: ShopState) -> str:
    return state.greeting()


async def optional(search: FromQuery[str | None], absent: NamedDependency[int | None]) -> object:
    return search, absent


async def add(a: FromQuery[int] = 1, b: FromQuery[int] = 1) -> int:
    return a + b


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        (Sessions().provide_session, "not advanced-alchemy's"),
        (from_state, "Welcome to the shop"),
        (optional, (None, None)),
        (Counter(), 4),
        (partial(add, a=1), 2),
        *((Provide(kind, sync_to_thread=False), kind()) for kind in (Struct, Data)),
    ],
)
async def test_a_provider_gives_both_the_same(provider, expected):
    assert await in_both(show, dependencies={"value": provider}, state=State({"name": "the shop"})) == repr(expected)


async def test_a_provider_gets_defaults_however_they_are_declared():
    async def value(
        a: Annotated[int, Dependency(default=1)],
        b: Annotated[int, Parameter(default=2)],
        c: int,
        d: int = Dependency(default=4),
        e: int = Parameter(default=5),
    ) -> object:
        return a, b, c, d, e

    app_wide = {"c": Parameter(int, default=3)}
    assert await in_both(show, dependencies={"value": value}, parameters=app_wide) == "(1, 2, 3, 4, 5)"


@pytest.mark.parametrize(("provided", "expected"), [("", "(1, None, 3, 4)"), ("abcd", "(9, 9, 9, 9)")])
async def test_a_task_gets_defaults_only_where_nothing_provides(provided, expected):
    async def probe(
        a: Annotated[int, Dependency(default=1)],
        b: NamedDependency[int | None],
        c: NamedDependency[int] = 3,
        d: int = Dependency(default=4),
    ) -> str:
        return repr((a, b, c, d))

    nines = {name: Provide(lambda: 9, sync_to_thread=False) for name in provided}
    assert await in_both(probe, dependencies=nines) == expected


async def test_the_state_is_the_apps_own_as_the_class_that_is_asked_for():
    async def probe(state: ShopState) -> str:
        state.visits = state.get("visits", 0) + 1
        return state.greeting()

    state = State({"name": "the shop"})
    assert await in_both(probe, state=state) == "Welcome to the shop"
    assert state.visits == 2


async def test_a_provided_value_is_converted_unless_validation_is_skipped():
    async def probe(
        port: NamedDependency[int], folder: NamedDependency[Path | None], raw: NamedDependency[SkipValidation[int]]
    ) -> str:
        return repr((port, folder.name, raw))

    dependencies = {name: Provide(lambda: "80", sync_to_thread=False) for name in ("port", "folder", "raw")}
    assert await in_both(probe, dependencies=dependencies) == "(80, '80', '80')"


async def test_a_blocking_clean_up_runs_off_the_loop_and_a_second_yield_is_ignored():
    threads = []

    def blocking() -> Iterator[int]:
        yield 1
        threads.append(threading.current_thread())

    async def value(blocking: NamedDependency[int]) -> AsyncIterator[int]:
        yield blocking
        yield 2

    assert await in_both(show, dependencies={"value": value, "blocking": blocking}) == "1"
    assert [each is threading.current_thread() for each in threads] == [False, False]


async def test_a_config_that_makes_its_own_sessions_makes_the_jobs_too(url):
    class Config(SQLAlchemyAsyncConfig):
        def provide_session(self, state: State, scope: Scope) -> AsyncSession:
            session = super().provide_session(state, scope)
            session.info["tenant"] = "acme"
            return session

    async def probe(db_session: NamedDependency[AsyncSession]) -> str:
        await db_session.execute(text("INSERT INTO orders VALUES (1)"))
        return db_session.info["tenant"]

    run_sql(url, "CREATE TABLE orders (id integer)")
    config = Config(
        connection_string=async_url(url), session_dependency_key="db_session", before_send_handler="autocommit"
    )
    assert await in_both(probe, plugins=[SQLAlchemyPlugin(config)]) == "acme"
    await config.get_engine().dispose()
    assert run_sql(url, "SELECT count(*) FROM orders") == [(2,)]
