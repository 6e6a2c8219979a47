"""What mypy and pyright must say of calls. `make lint` runs both, and nothing runs this file.

Each line that must be an error carries an ignore comment, and both checkers report one that is not needed.
"""

from typing import Any, assert_type

from litestar.di import NamedDependency
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import INJECTED, ChildFailed, QueuedTaskRecord, QueueService, TaskResult, current_job, step, task


@task("plain", retries=3)
async def plain(n: int, *, loud: bool = False) -> str:
    return ""


@task
def blocking(n: int) -> bytes:
    return b""


@task
async def injected(n: int, db_session: NamedDependency[AsyncSession] = INJECTED) -> int:
    return n


@task()
async def injected_by_keyword(n: int, *, db_session: AsyncSession = INJECTED) -> None: ...


@task
async def pair(n: int, label: str = "") -> float:
    return n


@task
def wide(a: int, b: str, c: bytes, d: float = 0, e: bool = False) -> int:
    return a


@task
async def bare() -> int:
    return 0


async def right(service: QueueService) -> None:
    assert_type(await plain(1), str)
    assert_type(await plain.enqueue(1, loud=True), TaskResult[str])
    assert_type(await plain.using(delay=1).enqueue(n=1), TaskResult[str])
    assert_type(await blocking.enqueue(1), TaskResult[bytes])
    assert_type(await injected.enqueue(1), TaskResult[int])
    assert_type(await injected_by_keyword.enqueue(1), TaskResult[None])
    assert_type((await (await plain.enqueue(1)).wait()).result, str | None)
    assert_type(await service.enqueue(plain, 1), TaskResult[str])
    assert_type(await service.enqueue(blocking.using(key="k"), 1), TaskResult[bytes])
    assert_type(await service.enqueue(injected, 1), TaskResult[int])
    assert_type(await service.enqueue("by name", "anything", at="all"), TaskResult[Any])
    assert_type((await service.enqueue_many(plain, [(1,)]))[0], TaskResult[str])
    assert_type((await service.enqueue_many(blocking, [(1,)]))[0], TaskResult[bytes])
    assert_type((await service.enqueue_many(injected.using(delay=1), ((n,) for n in range(3))))[0], TaskResult[int])
    assert_type((await service.enqueue_many(plain, [[1]]))[0], TaskResult[Any])
    assert_type((await service.enqueue_many("by name", [(1,), ("a", 2)]))[0], TaskResult[Any])


def right_when_blocking(service: QueueService) -> None:
    with service.sync as queue:
        assert_type(queue.enqueue(plain, 1).sync.wait(timeout=1), TaskResult[str])
        assert_type(queue.enqueue(blocking, 1), TaskResult[bytes])
        assert_type(queue.enqueue("by name", 1), TaskResult[Any])
        assert_type(queue.enqueue_many(plain, [(1,)])[0], TaskResult[str])
        assert_type(queue.get_job(1), QueuedTaskRecord | None)
        assert_type(queue.cancel_job(1), bool)
        assert_type(queue.count_jobs(status="failed"), int)


async def wrong(service: QueueService) -> None:
    await plain.enqueue("x")  # type: ignore
    await plain.enqueue()  # type: ignore
    await plain.enqueue(1, 2)  # type: ignore
    await plain.enqueue(1, nope=2)  # type: ignore
    await blocking.enqueue("x")  # type: ignore
    await plain.using(delay=1).enqueue("x")  # type: ignore
    await plain.using(dealy=1).enqueue(1)  # type: ignore
    await injected.enqueue("x")  # type: ignore
    await injected.enqueue()  # type: ignore
    await injected.enqueue(1, 2, 3, nope=4)  # type: ignore
    await injected_by_keyword.enqueue("x")  # type: ignore
    await service.enqueue(plain, "x")  # type: ignore
    await service.enqueue(plain)  # type: ignore
    await service.enqueue(blocking, 1, nope=2)  # type: ignore
    service.sync.enqueue(plain, "x")  # type: ignore
    service.sync.enqueue(blocking)  # type: ignore
    await service.enqueue_many(plain, [("x",)])  # type: ignore
    await service.enqueue_many(blocking, [(1, 2)])  # type: ignore
    await service.enqueue_many(plain, [1])  # type: ignore
    service.sync.enqueue_many(plain, [("x",)])  # type: ignore
    service.sync.get_job()  # type: ignore
    plain.enqueue(1)  # type: ignore


@step(retries=2)
async def charge(cents: int) -> str:
    return ""


@step
def render(page: int) -> bytes:
    return b""


async def workflow() -> None:
    assert_type(await charge(1), str)
    assert_type(await render.using(name="cover")(page=1), bytes)
    assert_type(await plain.call(1, loud=True), str)
    assert_type(await blocking.map([(1,)]), list[bytes])
    assert_type(await plain.map([(1,)], return_exceptions=True), list[str | ChildFailed])
    assert_type(await blocking.map([(1,)], return_exceptions=True), list[bytes | ChildFailed])
    assert_type(await plain.using(queue="q").map((n,) for n in range(3)), list[str])
    assert_type(await injected.map([(1,)]), list[int])
    assert_type(await pair.map(zip([1], ["a"], strict=True)), list[float])
    assert_type(await pair.map([(1,)]), list[float])
    assert_type(await pair.map([]), list[float])
    assert_type(await plain.map([[1]]), list[str])
    assert_type(await pair.map([(1,), (2, "b")]), list[float])
    assert_type(await wide.map([(1, "a", b"", 1.5, True)]), list[int])
    assert_type(await wide.map([(1, "a", b"")]), list[int])
    assert_type(await bare.map([(), ()]), list[int])
    assert_type(await injected_by_keyword.map([(1,)]), list[None])
    uneven: list[tuple[Any, ...]] = [(1,), (2, "b")]
    await pair.map(uneven)
    assert_type(await current_job().receive("approved", bool), bool)
    await charge("1")  # type: ignore
    await plain.call()  # type: ignore
    await plain.map([("x",)])  # type: ignore
    await plain.map([("x",)], return_exceptions=True)  # type: ignore
    await plain.map([()])  # type: ignore
    await plain.map([1])  # type: ignore
    await plain.using(queue="q").map((str(n),) for n in range(3))  # type: ignore
    await blocking.map([("x",)])  # type: ignore
    await blocking.map([(1, 2)])  # type: ignore
    await injected.map([("x",)])  # type: ignore
    await pair.map([(1, 1)])  # type: ignore
    await wide.map([(1, "a", "c")])  # type: ignore
    await wide.map([(1, "a", b"", "d", True)])  # type: ignore
