"""Whether the rollback of a task's own session would lose writes, on whichever databases it uses."""

import asyncio

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from litestar_queues.store.db.sessions import TRANSACTION_ID
from litestar_queues.store.db.sqlite.begins import include_schema_changes

_CONNECTIONS = "litestar_queues.connections"


def follow_connections(session: AsyncSession | Session) -> None:
    """Have a new session note the connections that it takes, of which it has no public list."""
    event.listen(session.sync_session if isinstance(session, AsyncSession) else session, "after_begin", _note)


async def may_have_writes(session: AsyncSession | Session) -> bool:
    if not session.in_transaction():
        return False
    if isinstance(session, AsyncSession):
        return await session.run_sync(_may_have_writes)
    return await asyncio.to_thread(_may_have_writes, session)


def _note(session: Session, transaction: object, connection: Connection) -> None:
    include_schema_changes(connection)
    taken = session.info.setdefault(_CONNECTIONS, [])
    taken[:] = [connection, *(each for each in taken if each is not connection and not each.closed)]


def _may_have_writes(session: Session) -> bool:
    if session.new or session.deleted or any(map(session.is_modified, session.dirty)):
        return True
    return any(_may_have_written(each) for each in session.info.get(_CONNECTIONS, ()) if each.in_transaction())


def _may_have_written(connection: Connection) -> bool:
    if connection.dialect.name == "postgresql":
        return connection.scalar(TRANSACTION_ID) is not None
    # SQLite's driver begins only at a write. Where a database cannot tell, any open transaction counts.
    return bool(getattr(connection.connection.driver_connection, "in_transaction", True))
