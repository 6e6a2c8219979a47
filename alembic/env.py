"""Runs the queue's migrations on the connection that ``litestar_queues.store.db.migrations`` hands over."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="litestar_queues_alembic_version")
context.run_migrations()
