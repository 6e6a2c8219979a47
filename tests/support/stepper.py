"""A task that reports progress when a test tells it to."""

from queue import SimpleQueue

from litestar_queues import current_job, task
from tests.support.queue import until


class Stepper:
    def __init__(self):
        self._steps = steps = SimpleQueue()

        @task("stepper")
        async def run(note: str = "") -> str:
            while await until(lambda: not steps.empty()):
                step = steps.get()
                if isinstance(step, Exception):
                    raise step
                if step is None:
                    break
                current_job().report_progress(*step)
            return "done"

        self.task = run

    def report(self, done, message=None):
        self._steps.put((done, 10, message))

    def finish(self, error=None):
        self._steps.put(error)
