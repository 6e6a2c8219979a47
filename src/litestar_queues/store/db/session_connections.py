"""The connections of a task's session, of which it has no public list. With ``binds`` or replicas it has several."""

from weakref import WeakKeyDictionary

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session

from litestar_queues.store.db.sqlite.begins import include_schema_changes

_taken: WeakKeyDictionary[Session, list[Connection]] = WeakKeyDictionary()


def follow_connections(session: Session) -> None:
    """Have a new session note the connections that it takes."""
    event.listen(session, "after_begin", _note)


def connections_of(session: Session) -> list[Connection]:
    """Return those of a followed session's connections that are in a transaction."""
    return [each for each in _taken.get(session, ()) if each.in_transaction()]


def commit_all_but(session: Session, last: Connection) -> None:
    """The session itself would commit its connections in any order. Its later commit finds these with nothing to do."""
    while savepoint := session.get_nested_transaction():
        savepoint.commit()
    for each in connections_of(session):
        if each is not last:
            each.dialect.do_commit(each.connection)


def _note(session: Session, transaction: object, connection: Connection) -> None:
    include_schema_changes(connection)
    _taken[session] = [connection, *(each for each in connections_of(session) if each is not connection)]
