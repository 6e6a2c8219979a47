"""Whether the rollback of a task's own session would lose writes, on whichever databases it uses."""

import asyncio

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from litestar_queues.store.db.session_connections import connections_of
from litestar_queues.store.db.sessions import TRANSACTION_ID


async def may_have_writes(session: AsyncSession | Session) -> bool:
    if not session.in_transaction():
        return False
    if isinstance(session, AsyncSession):
        return await session.run_sync(_may_have_writes)
    return await asyncio.to_thread(_may_have_writes, session)


def _may_have_writes(session: Session) -> bool:
    if session.new or session.deleted or any(map(session.is_modified, session.dirty)):
        return True
    return any(map(_may_have_written, connections_of(session)))


def _may_have_written(connection: Connection) -> bool:
    if connection.dialect.name == "postgresql":
        return connection.scalar(TRANSACTION_ID) is not None
    # SQLite's driver begins only at a write. Where a database cannot tell, any open transaction counts.
    return bool(getattr(connection.connection.driver_connection, "in_transaction", True))
