"""All SQL.

Each state change is an *operation*: an async function that takes a ``Connection`` and runs ``@statement``s on it.
A ``Database`` runs an operation as a whole, so the same code serves PostgreSQL, SQLite and a caller's session.
Operations await nothing but their connection, and may be run again after a deadlock.

Locks are taken in one order: schedules by name, then jobs by id, then limits.
"""
