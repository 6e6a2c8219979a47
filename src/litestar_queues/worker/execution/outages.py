"""Telling the failures that the queue's own database or a shutdown causes from those of a task."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from traceback import walk_tb

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from litestar_queues.errors import StoreBusyError, StoreError
from litestar_queues.store.db.sessions import is_serialization_failure
from litestar_queues.worker import signals

SPARE_RETRIES = 2
"""What a job or a step gets beyond its own. They are few, since the task may be what makes its connection fail."""
_MOST_CAUSES = 10


def is_in_doubt(error: Exception) -> bool:
    """Whether a connection, a lock or a rival failed a commit, as opposed to the database refusing its writes."""
    return isinstance(error, OSError | StoreError) or _has_ended_transaction(error)


def earns_spare_retry(error: BaseException, has_session: bool) -> bool:
    """``has_session`` says whether the task was given one on the queue's database. Repositories wrap their errors."""
    # The signal may have reached the task's subprocesses too, or a proxy beside the worker. It causes no timeout.
    if signals.is_stopping() and type(error) is not TimeoutError:
        return True
    is_outage = _is_sessions_outage if has_session else _is_stores_outage
    with suppress(Exception):  # No exception is trusted to be well-behaved.
        return any(map(is_outage, islice(_with_causes(error), _MOST_CAUSES)))
    return False


def _is_stores_outage(error: BaseException) -> bool:
    return type(error) in (StoreError, StoreBusyError)


def _is_sessions_outage(error: BaseException) -> bool:
    """A busy store does not count here, since the lock may be that session's own."""
    return type(error) is StoreError or _has_ended_transaction(error) or _has_failed_to_connect(error)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _has_ended_transaction(error: BaseException) -> bool:
    if isinstance(error, DBAPIError):
        return error.connection_invalidated or is_serialization_failure(error)
    # asyncpg raises this just after the server has ended a session, and SQLAlchemy 2.0 passes it on as it is.
    return type(error).__name__ == "InternalClientError"


def _has_failed_to_connect(error: BaseException) -> bool:
    """Only the place tells it from a failure to reach anything else: the driver may raise a bare ``OSError``."""
    return any(frame.f_code is Engine.raw_connection.__code__ for frame, _ in walk_tb(error.__traceback__))
