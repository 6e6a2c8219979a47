"""When a transaction of an app's own engine begins.

Python's driver begins only at a statement whose first word is INSERT, UPDATE, DELETE or REPLACE. Any other write that
comes first commits at once, and so does the release of a savepoint that comes first. No rollback could undo those.
"""

import re
import sqlite3
from typing import Any

from sqlalchemy import Connection, event

from litestar_queues.store.db.tables import meta

_OF_A_TASK = "litestar_queues_of_a_task"
_FIRST_WORD = re.compile(r"(?:\s|--.*|/\*(?s:.*?)\*/)*+(\w*)")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|--.*|/\*(?s:.*?)\*/""")
_CHANGES_ROWS = re.compile(r"\b(INSERT|UPDATE|DELETE|REPLACE\s+INTO)\b", re.IGNORECASE)
# Unlike BEGIN, this does nothing in autocommit mode. It also waits for the lock, which a write after a read cannot.
_EMPTY_WRITE = f"UPDATE {meta.name} SET version = version WHERE 0"


def include_schema_changes(connection: Connection) -> None:
    """This is for tasks alone. An app's own migrations may count on the driver to commit those."""
    connection.execution_options(**{_OF_A_TASK: True})


def begin_if_needed(cursor: Any, statement: str, context: Any) -> None:
    if context.root_connection.connection.driver_connection.in_transaction or not _is_missed(statement, context):
        return
    try:
        context.dialect.do_execute(cursor, _EMPTY_WRITE, (), context)
    except sqlite3.OperationalError as error:
        if "no such table" not in str(error):  # Until the queue has its tables, it has no part in any transaction.
            raise


def outlast_savepoints(connection: Connection) -> None:
    """Release no savepoint of a transaction that one of them may have begun. Its commit or rollback ends them all."""
    is_autocommit = getattr(connection.connection.driver_connection, "isolation_level", None) is None
    if not (is_autocommit or event.contains(connection, "before_cursor_execute", _skip_release)):
        event.listen(connection, "before_cursor_execute", _skip_release, retval=True)


def _skip_release(connection: Connection, cursor: Any, statement: str, parameters: Any, *_: Any) -> tuple[str, Any]:
    return "SELECT 1" if statement.startswith("RELEASE SAVEPOINT ") else statement, parameters


def _is_missed(statement: str, context: Any) -> bool:
    match next(_FIRST_WORD.finditer(statement))[1].upper():
        case "SAVEPOINT":
            return True
        case "WITH":
            return bool(_CHANGES_ROWS.search(_QUOTED.sub(" ", statement)))
        case "CREATE" | "ALTER" | "DROP":
            return _OF_A_TASK in context.execution_options
    return False
