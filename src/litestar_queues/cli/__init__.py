"""The ``litestar queues`` commands."""

import click


@click.group()
def queues() -> None:
    """Run and manage background jobs and schedules."""
