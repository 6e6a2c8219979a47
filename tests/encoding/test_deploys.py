"""A worker whose classes lack a field does not run a job that gives it."""

from dataclasses import field, make_dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from pydantic.alias_generators import to_camel

from litestar_queues import ConfigurationError, task
from litestar_queues.testing import QueueTester

OLD = {"id": int}
NEW = {"id": int, "gift_note": str | None}


def dataclass_of(fields, default=None):
    optional = [(name, kind, field(default=default)) for name, kind in fields.items() if name != "id"]
    return make_dataclass("Order", [("id", int), *optional], frozen=True)


def struct_of(fields, default=None, **options):
    optional = [(name, kind, default) for name, kind in fields.items() if name != "id"]
    return msgspec.defstruct("Order", [("id", int), *optional], **options)


def attrs_of(fields, default=None):
    made = {name: attrs.field(type=kind, default=default) for name, kind in fields.items() if name != "id"}
    kind = attrs.make_class("Order", {"id": attrs.field()} | made)
    kind.__annotations__ = fields
    return kind


def model_of(fields, default=None, **config):
    optional = {name: (kind, default) for name, kind in fields.items() if name != "id"}
    return pydantic.create_model("Order", __config__=config, id=(int, ...), **optional)


def tuple_of(fields, default=None):
    class Old(NamedTuple):
        id: int

    class New(NamedTuple):
        id: int
        gift_note: str | None = default

    return Old if fields is OLD else New


def array_of(*given):
    return struct_of(*given, array_like=True, tag=True)


CLASSES = [
    dataclass_of,
    struct_of,
    lambda *given: struct_of(*given, rename="camel", tag=True),
    array_of,
    attrs_of,
    tuple_of,
    model_of,
    lambda *given: model_of(*given, alias_generator=to_camel, populate_by_name=True),
    lambda fields, default=None: TypedDict("Order", fields, total=False),
]


def inside(class_of, kind, value):
    outer = class_of({"id": int, "order": kind | None})
    return outer, outer(id=1, order=value)


PLACES = [
    lambda kind, value: (kind, value),
    lambda kind, value: (list[kind | None], [None, value]),
    lambda kind, value: (dict[int, tuple[int, kind]], {7: (1, value)}),
    lambda kind, value: (tuple[datetime, dict[str, kind]], (datetime.now(ZoneInfo("Europe/Berlin")), {"a": value})),
    lambda kind, value: inside(dataclass_of, kind, value),
]


def shown(value):
    """Equal sets may list their members in another order."""
    return repr(("frozenset", sorted(map(repr, value))) if type(value) is frozenset else value)


def taking(annotation, name):
    async def take(order: annotation) -> str:
        return shown(order)

    return task(name)(take)


async def enqueue_across(open_service, cases):
    """Enqueue each (annotation, value, the worker's annotation). Return the producer, and the other's service."""
    senders = [taking(sent, f"take {place}") for place, (sent, _, _) in enumerate(cases)]
    producer = await open_service(tasks=senders)
    for place, (sender, (_, value, _)) in enumerate(zip(senders, cases, strict=True)):
        await (producer.enqueue(sender, value) if place % 2 else producer.enqueue(sender, order=value))
    takers = [taking(taken, f"take {place}") for place, (_, _, taken) in enumerate(cases)]
    return producer, await open_service(tasks=takers)


async def run_due(service, after=0):
    async with QueueTester(service) as queue:
        await queue.advance(after)
    return (await service.list_jobs(limit=1000)).items[::-1]


async def test_a_job_with_an_unknown_field_waits_for_a_worker_that_knows_it(open_service):
    cases = []
    for class_of in CLASSES:
        old, new, filled = class_of(OLD), class_of(NEW), class_of(NEW, "Enjoy")
        order = new(id=1, gift_note="private")
        cases += [(*place(new, order), place(old, old(id=1))[0]) for place in PLACES]
        cases.append((filled, filled(id=1, gift_note=None), old))
    old, new = dataclass_of(OLD), dataclass_of(NEW)
    cases.append((frozenset[new], frozenset({new(1), new(2, "private")}), frozenset[old]))
    for class_of in (dataclass_of, model_of):
        old, new = class_of(OLD), class_of(NEW)
        cases.append((*inside(model_of, new, new(id=1, gift_note="private")), inside(model_of, old, None)[0]))
    newer, older = await enqueue_across(open_service, cases)

    put_off = await run_due(older)
    assert [(job.finished_at, job.retry_count) for job in put_off] == len(cases) * [(None, 0)]
    assert [job.error for job in put_off if "does not fit" not in job.error or "private" in job.error] == []
    assert "Order does not have (`gift_note`)" in put_off[0].error
    assert [job.result for job in await run_due(newer, after=600)] == [shown(value) for _, value, _ in cases]


async def test_a_field_that_nobody_gave_can_be_added_and_removed(open_service):
    cases, expected = [], []
    for class_of in CLASSES:
        old, new = class_of(OLD), class_of(NEW)
        for sent, taken in [(old, new)] if class_of in (tuple_of, array_of) else [(old, new), (new, old)]:
            for place in (PLACES[0], PLACES[2], PLACES[4]):
                annotation, arrives = place(taken, taken(id=1))
                cases.append((*place(sent, sent(id=1)), annotation))
                expected.append(repr(arrives))
    _, worker = await enqueue_across(open_service, cases)
    assert [job.error or job.result for job in await run_due(worker)] == expected


class Positional(msgspec.Struct, array_like=True):
    pass


@pytest.mark.parametrize("base", [NamedTuple, Positional])
async def test_a_class_stored_by_place_that_loses_a_field_never_takes_one_value_for_another(open_service, base):
    class Old(base):
        id: int
        discount: int | None = None
        fee: int | None = None

    class New(base):
        id: int
        fee: int | None = None

    cases = [(*place(Old, old), place(New, New(1))[0]) for place in PLACES for old in (Old(1), Old(1, discount=5))]
    producer, worker = await enqueue_across(open_service, cases)
    assert [job.result for job in await run_due(worker) if "does not fit" not in (job.error or "")] == []
    assert [job.result for job in await run_due(producer, after=600)] == [shown(value) for _, value, _ in cases]


async def test_a_model_keeps_its_own_ways_of_taking_other_keys(open_service):
    class Renamed(pydantic.BaseModel):
        id: int
        note: str = pydantic.Field(validation_alias=pydantic.AliasChoices("note", "gift_note"))

    class Wrapped(pydantic.BaseModel):
        id: int

        @pydantic.model_serializer
        def wrap(self) -> dict[str, Any]:
            return {"key": self.id}

        @pydantic.model_validator(mode="before")
        @classmethod
        def unwrap(cls, data):
            return {"id": data.get("key", data.get("id"))}

    new = model_of(NEW)
    cases = [(new, new(id=1, gift_note="Hi"), taken) for taken in (Renamed, model_of(OLD, extra="allow"))]
    cases.append((tuple[Wrapped, datetime], (Wrapped(id=1), datetime.now(ZoneInfo("UTC"))), tuple[Wrapped, Any]))
    _, worker = await enqueue_across(open_service, cases)
    renamed, extra, wrapped = [job.error or job.result for job in await run_due(worker)]
    assert (renamed, extra) == ("Renamed(id=1, note='Hi')", "Order(id=1, gift_note='Hi')")
    assert wrapped.startswith("(Wrapped(id=1)")


async def test_a_declared_schedule_follows_a_class_that_loses_a_field(open_service):
    for order in (dataclass_of(NEW)(1, "Hi"), dataclass_of(OLD)(1)):

        @task("report", interval=3600, args=(order,))
        async def report(order: type(order)) -> str:
            return shown(order)

        service = await open_service(tasks=[report])
        await service.initialize_schedules()
    assert {job.result for job in await run_due(service, after=3601) if job.status == "completed"} == {"Order(id=1)"}


def test_a_follow_up_that_would_lose_a_field_is_refused():
    base = dataclass_of(OLD)
    gift = make_dataclass("Gift", [("note", str)], bases=(base,), frozen=True)

    async def deliver(order: gift) -> None: ...

    with pytest.raises(ConfigurationError, match="lacks the field 'note'"):
        task(on_failure=taking(base, "refund"))(deliver)
