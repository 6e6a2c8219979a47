"""Any argument either comes back from a task as it was given, or is refused at enqueue."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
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
ANYTHING = json_of(
    *(st.floats(), st.binary(), st.uuids(), st.decimals(), st.tuples(st.integers()), st.frozensets(st.integers())),
    text=st.text(st.sampled_from('a\0\\"\ud800\udc00\u2028\n'), max_size=3),
)


@pytest.fixture
def trip(url):
    @task
    async def echo(invoice: Invoice | None, value: Any) -> tuple[Invoice | None, Any]:
        return invoice, value

    with QueueTester(QueueService(QueueConfig(queue_backend=url))).sync as queue:

        def there_and_back(*args):
            queue.service.sync.enqueue(echo, *args)
            queue.service.sync.enqueue_many(echo, [args, args])
            return {repr(job.result) for job in queue.run_due()}

        yield there_and_back


@seeded(60)
@given(invoice=INVOICES, value=PLAIN)
def test_typed_and_plain_values_always_make_the_trip(trip, invoice, value):
    assert trip(invoice, value) == {repr((invoice, value))}


@seeded(100)
@given(value=ANYTHING)
def test_anything_else_is_unchanged_or_refused(trip, value):
    try:
        returned = trip(None, value)
    except PayloadError:
        return
    assert returned == {repr((None, value))}
