"""A runner's child processes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from litestar_queues.service import QueueService
from litestar_queues.worker.execution.attempt import Attempt

if TYPE_CHECKING:
    from litestar import Litestar


class ProcessPool:
    def __init__(self, service: QueueService, app: "Litestar | None", on_begin: Callable[[Attempt], None]) -> None:
        self._on_begin = on_begin

    async def run(self, attempt: Attempt) -> str | None:
        raise NotImplementedError

    def close(self) -> None:
        """Kill every child."""
