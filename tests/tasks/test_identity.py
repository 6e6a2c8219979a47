"""Which changes to a schedule's arguments make it another definition."""

import hashlib
import json
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pydantic
import pytest

from litestar_queues import task
from tests.support.queue import run_sql


class Patch(pydantic.BaseModel):
    name: str | None = None


@dataclass(frozen=True)
class Report:
    id: int


@dataclass(frozen=True)
class Audit(Report):
    pass


def noon(zone):
    return datetime(2030, 1, 1, 12, tzinfo=zone)


def declaring(kind, value):
    @task("tick", cron="0 0 1 7 *", args=[value])
    async def tick(value: kind): ...

    return tick


CHANGES = {
    "unset": (Patch, Patch(name=None), Patch()),
    "subclass": (Report, Report(1), Audit(1)),
    "zone": (datetime, noon(ZoneInfo("Europe/Berlin")), noon(ZoneInfo("Africa/Lagos"))),
    "offset to zone": (datetime, noon(timezone(timedelta(hours=1))), noon(ZoneInfo("Europe/Berlin"))),
    "tuple keys": (dict[tuple[int, int], int], {(1, 2): 3}, {(2, 1): 3}),
    "dataclass keys": (dict[Report, int], {Report(1): 3}, {Report(2): 3}),
}


@pytest.mark.parametrize(("kind", "old", "new"), CHANGES.values(), ids=CHANGES)
async def test_a_change_that_the_task_would_see_is_stored(url, open_service, kind, old, new):
    payloads = []
    for value in (old, old, new):
        await (await open_service(tasks=[declaring(kind, value)])).initialize_schedules()
        payloads.append(run_sql(url, "SELECT payload FROM litestar_queues_schedules"))
    assert payloads[0] == payloads[1] != payloads[2]


def test_the_order_of_compound_keys_does_not_count():
    one, other = (declaring(dict[Report, int], dict.fromkeys(map(Report, ids), 0)) for ids in ([1, 2], [2, 1]))
    assert one.declaration.fingerprint == other.declaration.fingerprint


@pytest.mark.parametrize(
    ("kind", "value", "payload"),
    [
        (Patch, Patch(), '[[{"name":null}],{}]'),
        (datetime, noon(ZoneInfo("Europe/Berlin")), '[["2030-01-01T12:00:00+01:00"],{}]'),
    ],
)
async def test_an_upgrade_revives_no_schedule_that_version_1_stored(url, open_service, kind, value, payload):
    first = await open_service(tasks=[declaring(kind, value)])
    await first.initialize_schedules()
    await first.delete_schedule("tick")
    [(timing, template)] = run_sql(url, "SELECT timing, template FROM litestar_queues_schedules")
    digest = hashlib.sha256(repr((timing, tuple(json.loads(template)), payload)).encode()).hexdigest()[:20]
    run_sql(url, f"UPDATE litestar_queues_schedules SET fingerprint = '{digest}', payload = '{payload}'")
    run_sql(url, "DELETE FROM litestar_queues_declarations")

    assert await (await open_service(tasks=[declaring(kind, value)])).initialize_schedules() == []
    assert run_sql(url, "SELECT fingerprint, payload FROM litestar_queues_schedules") == [(digest, payload)]
