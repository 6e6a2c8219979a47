"""Arguments and results arrive as their annotated types, or are refused. Nothing is altered on the way."""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from litestar_queues import PayloadError, task
from litestar_queues.testing import QueueTester
from tests.support.queue import run_sql

MIB = 1024 * 1024
AN_ID = UUID("0b0e7a52-3c5f-4d0b-9f43-5f3f7c1d2e9a")
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


class Colour(enum.Enum):
    RED = "red"


class Point(msgspec.Struct):
    x: int
    y: int = 0


class Cat(msgspec.Struct, tag=True):
    name: str


class Dog(msgspec.Struct, tag=True):
    name: str


@dataclass
class Order:
    id: UUID
    total: Decimal
    points: list[Point]


@dataclass
class RushOrder(Order):
    by: str = "noon"


@dataclass(eq=False, slots=True)
class Meeting:
    at: datetime


class Account(pydantic.BaseModel):
    user_name: str = pydantic.Field(alias="userName")
    joined: datetime | None = None


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Address(TypedDict):
    city: str


class Pair(NamedTuple):
    left: int
    right: bytes


CARRIED = [
    (Point, Point(1, 2)),
    (Order, Order(AN_ID, Decimal("19.90"), [Point(1)])),
    (Account, Account(userName="ada", joined="2030-01-01T00:00:00Z")),
    (list[Account], [Account(userName="ada")]),
    (Account | None, None),
    (Account | None, Account(userName="ada")),
    (Cat | Dog, Dog("Rex")),
    (int | str, "7"),
    (UUID, AN_ID),
    (Decimal, Decimal("1.10")),
    (datetime, datetime(2030, 1, 1, 1, 2, 3, 4, tzinfo=UTC)),
    (date, date(2030, 1, 1)),
    (time, time(1, 2)),
    (timedelta, timedelta(days=-1, microseconds=1)),
    (Colour, Colour.RED),
    (bytes, bytes(range(256))),
    (Pair, Pair(1, b"\0")),
    (Address, {"city": "Apia"}),
    (dict[int, tuple[int, ...]], {2: (1,), 1: ()}),
    (frozenset[int], frozenset({1})),
    (int, 2**200),
    (float, float("nan")),
    (float | None, float("inf")),
    (Path, Path("/tmp")),
    (Order, RushOrder(AN_ID, Decimal(1), [])),
    (float, -0.0),
    (float, 1e-320),
    (str, "nul \0, quote ' \", backslash \\u0000, emoji \U0001f600, %s $1 ?"),
    (Any, {"b": [1, 1.0, True, None], "a": {"\0": ""}}),
]


def echo_of(annotation, name="echo"):
    async def echo(value: annotation) -> annotation:
        return value

    return task(name)(echo)


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


async def test_values_arrive_and_return_as_they_were_given(open_service):
    echoes = [echo_of(annotation, f"echo {place}") for place, (annotation, _) in enumerate(CARRIED)]
    async with QueueTester(await open_service()) as queue:
        for echo, (_, value) in zip(echoes, CARRIED, strict=True):
            await echo.enqueue(value)
            await echo.using(key=echo.name, priority=-1).enqueue(value=value)
        assert [repr(job.result) for job in await queue.run_due()] == 2 * [repr(value) for _, value in CARRIED]


@pytest.mark.parametrize(
    ("annotation", "given", "arrives"),
    [
        (float, 1, 1.0),
        (UUID, str(AN_ID).upper(), AN_ID),
        (Colour, "red", Colour.RED),
        (Point, {"x": 1}, Point(1)),
        (Account, {"userName": "ada"}, Account(userName="ada")),
        (list[int], (1, 2), [1, 2]),
    ],
)
async def test_a_plain_spelling_of_a_value_arrives_as_its_type(annotation, given, arrives):
    async with QueueTester() as queue:
        await echo_of(annotation).enqueue(given)
        assert [repr(job.result) for job in await queue.run_due()] == [repr(arrives)]


@pytest.mark.parametrize(
    ("annotation", "wrap", "unwrap"),
    [
        (datetime, lambda at: at, lambda value: value),
        (Meeting, Meeting, lambda value: value.at),
        (dict[str, list[datetime]], lambda at: {"at": [at]}, lambda value: value["at"][0]),
        (Account, lambda at: Account(userName="ada", joined=at), lambda value: value.joined),
    ],
)
async def test_a_time_in_the_repeated_hour_of_autumn_keeps_its_instant(annotation, wrap, unwrap):
    async with QueueTester() as queue:
        await echo_of(annotation).enqueue(wrap(REPEATED_HOUR))
        [job] = await queue.run_due()
    assert unwrap(job.result).isoformat() == "2030-10-27T02:30:00+01:00"


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "7"),
        (int, True),
        (int, 1.5),
        (str, None),
        (str, b"bytes"),
        (str, AN_ID),
        (str, "lone \ud800"),
        (Any, {"lone \ud800": 1}),
        (float, 2**53 + 1),
        (bytes, "text"),
        (list[bytes], ["text"]),
        (set[int], [1, 1]),
        (Any, Point(1)),
        (Any, object()),
        (Literal["a"], "b"),
        (Annotated[int, msgspec.Meta(gt=0)], 0),
        (Point, Point("one")),
        (Point, {"x": 1, "z": 2}),
        (list[Address], [{"city": "Apia", "street": "Beach Road"}]),
        (Account, {"userName": "ada", "admin": True}),
        (Login, Login(password="hunter2")),
    ],
    ids=lambda value: repr(value).partition(" at 0x")[0][:60],
)
async def test_what_would_not_arrive_unchanged_is_refused(annotation, value):
    async with QueueTester() as queue:
        with pytest.raises(PayloadError, match="of 'echo'"):
            await echo_of(annotation).enqueue(value)
        assert await queue.enqueued() == []


async def test_every_kind_of_parameter_is_typed_and_checked():
    @task
    def gather(first: UUID, /, second: Decimal = Decimal(2), *rest: date, flag: bool = False, **more: Colour) -> str:
        return repr((first, second, rest, flag, more))

    async with QueueTester() as queue:
        await gather.enqueue(AN_ID)
        await gather.enqueue(AN_ID, Decimal(3), date.min, flag=True, first=Colour.RED)
        for args, kwargs in [((), {}), ((AN_ID, Decimal(3), 4), {}), ((AN_ID,), {"other": "green"})]:
            with pytest.raises(PayloadError):
                await gather.enqueue(*args, **kwargs)
        assert [job.result for job in await queue.run_due()] == [
            gather(AN_ID),
            gather(AN_ID, Decimal(3), date.min, flag=True, first=Colour.RED),
        ]


async def test_parameters_named_like_options_reach_the_task(open_service):
    given = dict.fromkeys(["priority", "key", "timeout", "task", "self", "delay", "session", "name"], "mine")

    @task
    def collide(priority, key, timeout, task, self, delay, session, name):
        return locals()

    async with QueueTester(await open_service()) as queue:
        await collide.using(priority=3, key="theirs").enqueue(**given)
        await queue.service.enqueue("collide", **given)
        ran = await queue.run_due()
    assert [(job.result, job.priority, job.key) for job in ran] == [(given, 3, "theirs"), (given, 0, None)]


async def test_awkward_results_and_messages_still_reach_an_ending(open_service):
    awkward = ["nul \0", "lone \ud800", float("nan"), object(), "x" * 1_000_000]

    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    @task(retries=2)
    async def give(place: int):
        return awkward[place]

    @task
    async def throw(place: int):
        raise ValueError(awkward[place]) if place < len(awkward) else Unprintable()

    async with QueueTester(await open_service()) as queue:
        await queue.service.enqueue_many(give, [(place,) for place in range(4)])
        nul, lone, nan, unknown = await queue.run_due()
        await queue.service.enqueue_many(throw, [(place,) for place in range(6)])
        thrown = await queue.run_due()
    assert nul.result == "nul \0"
    assert [(job.status, job.retry_count) for job in (lone, nan, unknown)] == 3 * [("completed", 0)]
    assert [job.status for job in thrown] == 6 * ["failed"]
    assert [job.error for job in thrown[:3]] == ["ValueError: nul \\x00", "ValueError: lone \\ud800", "ValueError: nan"]
    assert len(thrown[4].error) < 3000


async def test_jobs_that_no_longer_fit_fail_with_the_cause_and_stop_no_others(open_service, url):
    old, new = echo_of(Any), echo_of(int)
    producer = await open_service(tasks=[old])
    jobs = await producer.enqueue_many(old, [(1,), ("two",), (3,), (4,), (5,), (6,)])
    run_sql(url, f"UPDATE litestar_queues_jobs SET payload = 'not json' WHERE id = {jobs[2].id}")
    run_sql(url, f"""UPDATE litestar_queues_jobs SET payload = '[[], {{"gone": 1}}]' WHERE id = {jobs[3].id}""")
    run_sql(
        url, f"UPDATE litestar_queues_jobs SET options = '[', metadata = '[', failures = '[' WHERE id = {jobs[4].id}"
    )
    service = await open_service(tasks=[new])
    async with QueueTester(service) as queue:
        await queue.advance(25 * 3600)
    ended = [job.to_dict() for job in (await service.list_jobs()).items[::-1]]
    assert [job["status"] for job in ended] == ["completed", "failed", "failed", "failed", "completed", "completed"]
    assert "Expected `int`, got `str`" in ended[1]["error"]
    assert "echo(value)" in ended[3]["error"]


async def test_a_payload_just_under_each_limit_runs(open_service):
    @task("n" * 200, queue="q" * 200)
    async def measure(value) -> int:
        return len(value)

    async with QueueTester(await open_service(namespace="\U0001f600" * 200)) as queue:
        await measure.enqueue("x" * (16 * MIB - 100))
        await measure.using(key="".join(chr(0x1F300 + 7 * place) for place in range(400))).enqueue(nested(100))
        assert [job.result for job in await queue.run_due()] == [16 * MIB - 100, 1]


async def test_a_payload_over_a_limit_is_refused():
    endless = []
    endless.append(endless)
    echo = echo_of(Any)
    async with QueueTester():
        for value in ("x" * 16 * MIB, ["x" * MIB] * 100):
            with pytest.raises(PayloadError, match=r"limit is 16,777,216.*pass its id"):
                await echo.enqueue(value)
        for value in (nested(101), nested(5000), endless):
            with pytest.raises(PayloadError, match="more than 100 levels"):
                await echo.enqueue(value)


async def test_arguments_stay_out_of_reprs_logs_and_errors(caplog):
    secret = "hunter" + "2"

    @task
    async def log_in(user: str, password: str, options: dict[str, Any]) -> dict[str, str]:
        raise OSError

    async with QueueTester() as queue:
        result = await log_in.using(metadata={"Token": secret}).enqueue("ada", secret, {"in": [{"api_key": secret}]})
        [job] = await queue.run_due()
        shown = [repr(result), repr(job), str(job.to_dict()), caplog.text]
        for annotation, value in [
            (int, secret),
            (Colour, secret),
            (Literal["a"], secret),
            (Account, {"joined": secret}),
        ]:
            with pytest.raises(PayloadError) as refusal:
                await echo_of(annotation, f"echo {len(shown)}").enqueue(value)
            shown.append(str(refusal.value))
    assert [text for text in shown if secret in text] == []
    assert job.to_dict()["arguments"] == {"user": "ada", "password": "***", "options": {"in": [{"api_key": "***"}]}}
    assert job.args[1] == secret


def test_declaring_a_task_compiles_nothing_and_shares_the_decoders_of_common_types(monkeypatch):
    compiled = []
    monkeypatch.setattr("builtins.exec", lambda *args, run=exec: compiled.append(args[0]) or run(*args))

    @task
    async def resize(width: int, height: int, tags: list[str]):
        pass

    assert not compiled
    (width, height, _), _ = resize.signature.codecs(3)
    assert width.decoder is height.decoder
    for args, name in ((("1", 2, []), "'width'"), ((1, "2", []), "'height'")):
        with pytest.raises(PayloadError, match=name):
            resize.signature.encode(args, {})
    assert compiled
