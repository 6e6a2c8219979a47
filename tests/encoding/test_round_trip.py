"""A task does with any argument what it does in a direct call, or the argument is refused at enqueue."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litestar_queues import PayloadError, QueueConfig, QueueService, task
from litestar_queues.testing import QueueTester
from tests.support.seeded import seeded


@dataclass
class Line:
    sku: UUID
    price: Decimal
    picture: bytes | None


class Invoice(msgspec.Struct):
    issued: datetime
    due: date
    grace: timedelta
    lines: dict[int, Line]
    note: int | str


def json_of(*leaves, text):
    return st.recursive(
        st.one_of(st.none(), st.booleans(), st.integers(), text, *leaves),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
        max_leaves=8,
    )


OFFSETS = st.integers(-23 * 60, 23 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))
LINES = st.builds(Line, st.uuids(), st.decimals(allow_nan=False), st.none() | st.binary())
INVOICES = st.builds(
    Invoice,
    st.datetimes(timezones=OFFSETS).map(lambda at: at.replace(fold=0)),  # A fixed offset has no fold.
    st.dates(),
    st.timedeltas(),
    st.dictionaries(st.integers(), LINES, max_size=2),
    st.integers() | st.text(),
)
PLAIN = json_of(st.floats(allow_nan=False, allow_infinity=False), text=st.text())
ZONES = st.sampled_from(["Europe/Berlin", "Europe/London", "America/St_Johns", "Australia/Lord_Howe", "UTC"])
# The nights on which these zones' clocks change, so that skipped and repeated hours come up.
NIGHTS = st.sampled_from([(3, 10), (3, 31), (4, 7), (10, 6), (10, 27), (11, 3)])
ZONED = st.builds(
    lambda night, minutes, zone, fold: datetime(2030, *night, *divmod(minutes, 60), tzinfo=ZoneInfo(zone), fold=fold),
    *(NIGHTS, st.integers(0, 200), ZONES, st.integers(0, 1)),
)
AWKWARD_TEXT = st.text(st.sampled_from('a\0\\"\ud800\u2028\n]'), max_size=3)
MARKS = st.sampled_from(["__as__", "value", "__unset__", "UUID", "dict"])
UNTYPED = json_of(
    *(st.floats(), st.binary(), st.uuids(), st.decimals(allow_nan=False), st.dates(), st.timedeltas(), ZONED),
    *(st.tuples(st.integers()), st.frozensets(st.uuids()), st.dictionaries(st.integers(), ZONED, max_size=2)),
    text=MARKS | st.text(max_size=3),
)


class Visit(pydantic.BaseModel):
    at: datetime | None = None
    scan: bytes = b""
    code: UUID | str = ""


class Patch(pydantic.BaseModel):
    name: str | None = None
    visits: list[Visit] = []
    made: UUID = pydantic.Field(default_factory=uuid4)


@dataclass
class Refund:
    amount: int


@dataclass
class Charge:
    amount: int


class Batch(msgspec.Struct, rename="camel"):
    all_patches: dict[str, Patch]
    moves: list[Refund | Charge]
    where: Path | str | UUID
    slots: tuple[datetime, ...]


def partly(model, **fields):
    return st.fixed_dictionaries({}, optional=fields).map(lambda given: model(**given))


CODES = st.uuids() | st.uuids().map(str)
VISITS = partly(Visit, at=st.none() | ZONED, scan=st.binary(max_size=4), code=CODES)
PATCHES = partly(Patch, name=st.none() | st.text(max_size=3), visits=st.lists(VISITS, max_size=2))
BATCHES = st.builds(
    Batch,
    st.dictionaries(st.sampled_from(["a", "a.visits", "__as__"]), PATCHES, max_size=2),
    st.lists(st.builds(Refund) | st.builds(Charge), max_size=2),
    CODES | st.just(Path("a/b")) | st.just("a/b"),
    st.lists(ZONED, max_size=2).map(tuple),
)


def behaviour(value):
    """What code can tell of a value. Unlike `==`, this sees types, zones and unset fields."""
    if isinstance(value, datetime):
        seen = [(value + timedelta(days=days)).astimezone(UTC).isoformat() for days in (0, 1, 180)]
        seen += [value.isoformat(), value.tzname()]
    elif isinstance(value, pydantic.BaseModel):
        seen = [sorted(value.model_dump(exclude_unset=True)), behaviour(dict(value))]
    elif isinstance(value, msgspec.Struct):
        seen = behaviour(msgspec.structs.asdict(value))
    elif isinstance(value, dict | list | tuple):
        seen = list(map(behaviour, value.items() if isinstance(value, dict) else value))
    else:
        seen = sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
    return [type(value).__name__, seen]


@pytest.fixture
def tester(url):
    with QueueTester(QueueService(QueueConfig(queue_backend=url))).sync as queue:
        yield queue


@pytest.fixture
def trip(tester):
    @task
    async def echo(
        invoice: Invoice | None, batch: Batch | None, value: Any
    ) -> tuple[Invoice | None, Batch | None, Any]:
        return invoice, batch, behaviour(value)

    def there_and_back(invoice=None, batch=None, value=None):
        args = invoice, batch, value
        tester.service.sync.enqueue(echo, *args)
        tester.service.sync.enqueue_many(echo, [args])
        one, other = (job.result for job in tester.run_due())
        assert repr(one[0]) == repr(other[0]) == repr(invoice)
        assert behaviour(one[1]) == behaviour(other[1]) == behaviour(batch)
        assert one[2] == other[2] == behaviour(value)

    return there_and_back


@seeded(40)
@given(invoice=INVOICES, value=PLAIN)
def test_typed_and_plain_values_always_make_the_trip(trip, invoice, value):
    trip(invoice=invoice, value=value)


@seeded(60)
@given(batch=BATCHES, value=UNTYPED)
def test_zones_unions_unset_fields_and_untyped_values_behave_as_in_a_direct_call(trip, batch, value):
    trip(batch=batch, value=value)


@seeded(30)
@given(value=json_of(st.builds(object), text=AWKWARD_TEXT))
def test_anything_else_is_unchanged_or_refused(trip, value):
    with suppress(PayloadError):
        trip(value=value)
