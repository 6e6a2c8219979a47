"""An order and its job are stored together or not at all. Running this creates `shop.db` in the working directory."""

from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig, SQLAlchemyPlugin, base
from litestar import Litestar, post
from litestar.di import NamedDependency
from litestar.exceptions import ClientException
from litestar.params import FromQuery
from litestar.testing import TestClient
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from litestar_queues import QueueConfig, QueuePlugin, task


class Order(base.BigIntBase):
    __tablename__ = "orders"

    item: Mapped[str]
    shipped: Mapped[bool] = mapped_column(default=False)


@task("orders.ship", retries=5)
async def ship(order_id: int, db_session: NamedDependency[AsyncSession]) -> str:
    order = await db_session.get_one(Order, order_id)
    order.shipped = True  # Committed when the task returns.
    return f"Shipped {order.item}"


@post("/orders")
async def place_order(item: FromQuery[str], db_session: NamedDependency[AsyncSession]) -> int:
    order = Order(item=item)
    db_session.add(order)
    await db_session.flush()
    job = await ship.using(session=db_session).enqueue(order.id)
    if item == "unicorn":
        raise ClientException("Out of stock.")
    await db_session.commit()
    return job.id


database = SQLAlchemyAsyncConfig(connection_string="sqlite+aiosqlite:///shop.db", create_all=True)
queue = QueuePlugin(QueueConfig(queue_backend=database))
app = Litestar([place_order], plugins=[SQLAlchemyPlugin(database), queue])

if __name__ == "__main__":
    with TestClient(app) as client:
        service = queue.service.sync
        before = service.count_jobs()
        assert client.post("/orders?item=unicorn").status_code == 400
        assert service.count_jobs() == before

        job = service.wait_for_job(client.post("/orders?item=teapot").json())
        assert job.result == "Shipped teapot"
        print(job.result)
