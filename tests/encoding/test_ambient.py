"""What a class takes from the clock or the context, while its object is made, arrives as it was or is refused."""

import datetime
import hashlib
import logging
import os
import subprocess
import sys
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Annotated

import attrs
import msgspec
import pydantic
import pytest

from litestar_queues import PayloadError, current_job, step, task
from litestar_queues.testing import QueueTester
from tests.encoding.test_values import SECRET, echo_of
from tests.support.queue import run_sql

user = ContextVar("user", default="nobody")
logger = logging.getLogger(__name__)


def current_user():
    return user.get()


@dataclass
class Line:
    by: str = ""


@dataclass(frozen=True, slots=True)
class Note:
    by: str = ""

    def __post_init__(self):
        self._sign()

    def _sign(self):
        object.__setattr__(self, "by", current_user())


@dataclass
class Order:
    lines: list[Line] = field(default_factory=lambda: [Line()])

    def __post_init__(self):
        for each in self.lines:
            each.by = user.get()


@attrs.define
class Cart:
    by: str = ""

    def __attrs_post_init__(self):
        self.by = user.get()


class Stamp(msgspec.Struct, tag=True):
    by: str = ""

    def __post_init__(self):
        self.by = user.get()


class Visit(pydantic.BaseModel):
    by: str = ""
    page: str = ""

    def model_post_init(self, context):
        self.by = user.get()


class Review(pydantic.BaseModel):
    by: str = ""

    @pydantic.model_validator(mode="after")
    def sign(self):
        self.by = current_user()
        return self


class Vote(pydantic.BaseModel):
    by: Annotated[str, pydantic.AfterValidator(lambda _: user.get())]


class Letter(pydantic.BaseModel):
    note: Note
    review: Review


async def test_fields_that_a_class_took_from_the_context_arrive_as_they_were(queue):
    @step
    async def write() -> Note:
        return Note()

    @task
    async def look(signed: list[Note | Cart | Stamp | Vote], visit: Visit, order: Order | None, letter: Letter) -> list:
        user.set("ann" if not written else "bob")
        written.append(await write())
        user.set("bob")
        paid = await current_job().receive("paid", Stamp)
        assert visit.model_fields_set == {"by"}
        return [each.by for each in (*signed, visit, *order.lines, letter.note, letter.review, written[-1], paid)]

    written = []
    user.set("ann")
    signed, letter, paid = [Note(), Cart(), Stamp(), Vote(by="")], Letter(note=Note(), review=Review()), Stamp()
    job = await look.enqueue(signed, Visit(), Order(), letter)
    assert "__as__" not in str(job.record.to_dict())
    user.set("bob")
    await queue.run_due()
    await queue.service.send_signal(job.id, "paid", paid)
    await queue.run_due()
    assert (await job.refresh()).result == ["ann"] * 10


async def test_post_init_still_fills_what_is_given_by_name(queue):
    echo_of(Note)
    user.set("ann")
    await queue.service.enqueue("echo", {"by": ""})
    assert [job.result.by for job in await queue.run_due()] == ["ann"]


def check_ahead(at):
    if at < datetime.datetime.now(datetime.UTC):
        raise ValueError("That time has passed.")


@dataclass
class Booking:
    at: datetime.datetime

    def __post_init__(self):
        check_ahead(self.at)


class Seat(msgspec.Struct, frozen=True):
    at: datetime.datetime

    def __post_init__(self):
        check_ahead(self.at)


class Table(pydantic.BaseModel):
    at: datetime.datetime

    def model_post_init(self, context):
        check_ahead(self.at)


@attrs.define
class Court:
    at: datetime.datetime = attrs.field(validator=lambda court, field, at: check_ahead(at))


@pydantic.dataclasses.dataclass
class Desk:
    at: pydantic.FutureDatetime


class Room(pydantic.BaseModel):
    at: pydantic.FutureDatetime | None
    day: pydantic.FutureDate


async def test_an_object_arrives_though_the_time_that_it_checks_has_passed(queue, url):
    @task
    async def confirm(made: list[Booking | Seat | Table | Court | Desk], room: Room, day: pydantic.FutureDate) -> list:
        return [each.at.isoformat() for each in (*made, room)]

    at = datetime.datetime(2201, 1, 1, tzinfo=datetime.UTC)
    made = [Booking(at), Seat(at), Table(at=at), Court(at), Desk(at)]
    await confirm.enqueue(made, Room(at=at, day=at.date()), at.date())
    # pydantic's clock cannot be moved.
    run_sql(url, "UPDATE litestar_queues_jobs SET payload = replace(payload, '2201', '2001')")
    assert [job.result for job in await queue.run_due()] == [["2001-01-01T00:00:00+00:00"] * 6]


SHARDING = """
import sys
from dataclasses import dataclass

import pydantic

from litestar_queues import QueueConfig, QueueService, task

@dataclass
class Post:
    tags: list[str]

    def __post_init__(self):
        self.tags = list({each.lower() for each in self.tags})

@dataclass
class Key:
    shard: int = 0

    def __post_init__(self):
        self.shard = hash("key")

class Photo(pydantic.BaseModel):
    tags: list[str]

    @pydantic.field_validator("tags")
    def unique(cls, tags):
        return list(set(tags))

@task
def index(post: Post, key: Key, photo: Photo): ...

with QueueService(QueueConfig(queue_backend=sys.argv[1])).sync as queue:
    if not queue.count_jobs():
        queue.enqueue(index, *(given := (Post([*"abcdef"]), Key(), Photo(tags=[*"abcdef"]))))
        print(given)
    else:
        print(tuple(queue.list_jobs()[0].args))
"""


def test_fields_that_depend_on_the_hashes_of_a_process_arrive_as_they_were(tmp_path):
    command = [sys.executable, "-c", SHARDING, str(tmp_path / "jobs.db")]
    given, arrived = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert arrived == given


def stamped_by(source):
    @dataclass
    class Receipt:
        def __post_init__(self):
            self.stamp = source()

    return Receipt


class Author:
    def __init__(self):
        self.name = current_user()


@dataclass
class Draft:
    day: date = field(default_factory=date.today)


@dataclass
class Page:
    def __post_init__(self):
        assert self.stamp

    @cached_property
    def stamp(self):
        return user.get()


@attrs.define
class Slotted:
    def __attrs_post_init__(self):
        assert self.stamp

    @cached_property
    def stamp(self):
        return user.get()


class Session(pydantic.BaseModel):
    _day: date = pydantic.PrivateAttr(default_factory=date.today)


@pytest.mark.parametrize(
    "kind",
    [
        *map(stamped_by, (date.today, os.getpid, user.get, current_user, Author, Draft)),
        stamped_by(lambda: f"report-{datetime.datetime.now(datetime.UTC):%Y}.pdf"),
        stamped_by(lambda: [int(time.time() / 86_400) for _ in range(1)]),
        Page,
        Slotted,
        Session,
    ],
)
async def test_an_attribute_from_the_clock_or_the_context_is_refused(kind):
    async with QueueTester() as queue:
        with pytest.raises(PayloadError, match=r"`\w+\.(stamp|_day)`.*reads the clock.*declare it as a field"):
            await echo_of(kind).enqueue(kind())
        assert await queue.enqueued() == []


async def test_an_attribute_that_does_not_show_its_state_is_refused():
    kind = stamped_by(hashlib.sha256)
    async with QueueTester():
        with pytest.raises(PayloadError, match="does not show its state"):
            await echo_of(kind).enqueue(kind())


@dataclass
class Upload:
    name: str
    time: int = 0

    def __post_init__(self):
        logger.debug("Made at %s", self.time)
        self.bucket = os.environ["BUCKET"]


async def test_an_attribute_from_the_settings_is_not_stored_and_follows_a_deploy(queue, url, monkeypatch):
    @task
    async def store(upload: Upload) -> str:
        return upload.bucket

    monkeypatch.setenv("BUCKET", SECRET)
    await store.enqueue(Upload("a"))
    assert SECRET not in str(run_sql(url, "SELECT payload FROM litestar_queues_jobs"))
    monkeypatch.setenv("BUCKET", "new")
    assert [job.result for job in await queue.run_due()] == ["new"]


@pytest.mark.parametrize("slots", [True, False])
async def test_a_cached_hash_is_worked_out_afresh(queue, slots):
    @attrs.frozen(cache_hash=True, slots=slots)
    class Tag:
        name: str

    @task
    async def is_among(tag: Tag, tags: set[Tag]) -> bool:
        return tag in tags and Tag("a") in tags

    await is_among.enqueue(Tag("a"), {Tag("a"), Tag("b")})
    assert [job.result for job in await queue.run_due()] == [True]
