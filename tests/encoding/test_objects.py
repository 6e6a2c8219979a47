"""An object whose class runs code when it is made arrives with all its state, or is refused."""

import asyncio
import io
import logging
import threading
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Generic, NamedTuple, TypedDict, TypeVar
from uuid import UUID, uuid4

import attrs
import msgspec
import pydantic
import pytest
from litestar import Litestar

from litestar_queues import PayloadError, QueueConfig, QueuePlugin, step, task
from litestar_queues.testing import QueueTester
from tests.encoding.test_values import SECRET, echo_of, giving
from tests.support.queue import run_sql

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    id: UUID = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "id", uuid4())


@attrs.define
class Cart:
    count: int
    total: int = attrs.field(init=False)

    def __attrs_post_init__(self):
        self.total = 2 * self.count


class Batch(msgspec.Struct):
    events: list[Event]


class Letter(pydantic.BaseModel):
    event: Event


@attrs.define
class Square:
    side: int

    @cached_property
    def area(self):
        return self.side**2


@attrs.define(slots=False)
class Cube:
    side: int

    def __attrs_post_init__(self):
        self.volume = self.side**3


class Tally:
    def __init__(self, owner):
        self.count, self.owner, self.done = 0, owner, threading.Event()


@dataclass
class Import:
    def __post_init__(self):
        self.tally, self.lock, self.log = Tally(self), asyncio.Lock(), logging.getLogger(__name__)


@dataclass
class Export:
    def __post_init__(self):
        self.pick, self.notes, self.report = min, io.StringIO(), lambda: self.notes.write("Done")
        self.numbers = iter(range(9))


class Marked:
    __slots__ = ("mark",)


@dataclass(slots=True, unsafe_hash=True)
class Tag(Marked):
    text: str


class Account(pydantic.BaseModel, Generic[T]):
    _visits: int = 0
    _lock = pydantic.PrivateAttr(default_factory=threading.Lock)


@dataclass
class Price:
    cents: int

    def __post_init__(self):
        self.cents *= 100


@dataclass
class Line:
    cells: str | list[str]

    def __post_init__(self):
        self.cells = self.cells.split(",")


@dataclass
class Signup:
    password: InitVar[str]
    length: int = field(init=False)

    def __post_init__(self, password):
        self.length = len(password)


@dataclass
class Box(Generic[T]):
    content: T


def changed(value, change):
    change(value)
    return value


def flow_of(value, annotation):
    @step
    async def make() -> annotation:
        return value

    @task
    async def flow() -> str:
        return repr(await make())

    return flow


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Event, Event()),
        (Batch | None, Batch([Event(), Event()])),
        (Letter, Letter(event=Event())),
        (Cart, changed(Cart(1), lambda cart: setattr(cart, "total", 7))),
        (Square, changed(Square(2), lambda square: square.area)),
        (Cube, Cube(2)),
        (Import, Import()),
        (Export, Export()),
        (Tag, Tag("a")),
        (Account, Account()),
        (Box[Decimal], Box(Decimal(1))),
    ],
)
async def test_an_object_arrives_with_its_fields_as_an_argument_a_result_and_a_step(annotation, value):
    echo, flow = echo_of(annotation), flow_of(value, annotation)
    async with QueueTester() as queue:
        echoed, flowed = await echo.enqueue(value), await flow.enqueue()
        await queue.run_due()
        assert repr((await echoed.refresh()).result) == (await flowed.refresh()).result == repr(value)


async def test_a_payload_without_a_derived_field_gets_it_from_post_init(queue, url):
    await echo_of(Cart).enqueue(Cart(1))
    run_sql(url, """UPDATE litestar_queues_jobs SET payload = '[[{"count":4}],{}]'""")
    assert [job.result.total for job in await queue.run_due()] == [8]


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Price, Price(5), r"Price changes this field; __post_init__.*\$\.cents"),
        (list[Line], [Line(SECRET)], r"a Line from its fields raised AttributeError; __post_init__.*\$\[0\]"),
        (Signup, Signup(SECRET), "Signup needs `password`.*give it a default"),
        (Account, changed(Account(), lambda each: setattr(each, "_visits", 5)), "`Account._visits`"),
        (Account[int], changed(Account(), lambda each: setattr(each, "_visits", 5)), r"`Account\[int\]._visits`"),
        (Import, changed(Import(), lambda each: setattr(each.tally, "count", 5)), "`Import.tally`"),
        (Export, changed(Export(), lambda each: setattr(each, "pick", max)), "`Export.pick`"),
        (Export, changed(Export(), lambda each: next(each.numbers)), "`Export.numbers`"),
        (Export, changed(Export(), lambda each: each.report()), "`Export.notes`"),
        (Tag, changed(Tag("a"), lambda tag: setattr(tag, "mark", SECRET)), "`Tag.mark`"),
        (dict[Tag, int], {changed(Tag("a"), lambda tag: setattr(tag, "mark", 1)): 1}, r"`Tag.mark`.*\$\[key\]"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_state_that_would_change_is_refused_as_an_argument_a_result_and_a_step(annotation, value, cause):
    echo, give, flow = echo_of(annotation), giving(value, annotation, "give"), flow_of(value, annotation)
    async with QueueTester() as queue:
        with pytest.raises(PayloadError, match=cause) as refusal:
            await echo.enqueue(value)
        given, flowed = await give.enqueue(), await flow.enqueue()
        await queue.run_due()
        assert (await flowed.refresh()).status == "failed"
        with pytest.raises(PayloadError, match=cause):
            _ = (await given.refresh()).result
    assert SECRET not in str(refusal.value)


async def test_a_refusal_gives_a_type_its_article():
    async with QueueTester():
        with pytest.raises(PayloadError, match="an Event cannot be stored"):
            await echo_of(object).enqueue(Event())


async def test_the_signature_namespace_serves_the_annotations_of_fields():
    class Fee(msgspec.Struct):
        amount: "Money"  # noqa: F821

    class Tax(NamedTuple):
        amount: "Money"  # noqa: F821

    class Tip(TypedDict):
        amount: "Money"  # noqa: F821

    @dataclass
    class Order:
        amounts: "list[Money]"  # noqa: F821
        id: "UUID"
        rest: tuple[Fee, Tax, Tip]

    echo = echo_of(Order)
    plugin = QueuePlugin(QueueConfig(queue_backend="memory"))
    Litestar(signature_namespace={"Money": Decimal, "UUID": str}, plugins=[plugin])
    order = Order([Decimal(1)], uuid4(), (Fee(Decimal(2)), Tax(Decimal(3)), {"amount": Decimal(4)}))
    async with QueueTester() as queue:
        await echo.enqueue(order)
        assert [job.result for job in await queue.run_due()] == [order]
