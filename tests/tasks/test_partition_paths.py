"""A partition's path is checked against the annotations that lie on it."""

from dataclasses import dataclass

import pytest

from litestar_queues import ConfigurationError, Partition, task


@dataclass
class Order:
    id: int


async def test_a_field_of_an_optional_parameter_is_checked(queue):
    async def apply(order: Order | None) -> None: ...

    job = await queue.service.enqueue(task("right", partition=Partition("order.id"))(apply), Order(7))
    assert job.record.partition == "7"
    with pytest.raises(ConfigurationError, match="Order has no field 'idd'"):
        task("wrong", partition=Partition("order.idd"))(apply)
