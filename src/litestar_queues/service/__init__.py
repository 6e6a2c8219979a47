"""``QueueService``: everything that an app or a script asks of the queue."""

from litestar_queues.service.commands import CommandCalls
from litestar_queues.service.enqueueing import EnqueueCalls
from litestar_queues.service.queries import QueryCalls
from litestar_queues.service.schedules import ScheduleCalls
from litestar_queues.service.workflows import WorkflowCalls


class QueueService(EnqueueCalls, CommandCalls, QueryCalls, ScheduleCalls, WorkflowCalls):
    """The queue, as an async context manager. Opening it starts no worker and declares no schedule."""
