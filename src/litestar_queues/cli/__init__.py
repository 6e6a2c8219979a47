"""The ``litestar queues`` commands. Each module adds its own to the group."""

from litestar_queues.cli import admin, cloud, jobs, schedules, worker  # noqa: F401
from litestar_queues.cli.context import cli as queues

__all__ = ["queues"]
