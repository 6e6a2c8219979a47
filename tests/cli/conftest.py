import json
import shlex
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from litestar import Litestar

from litestar_queues import QueueConfig, QueuePlugin, WorkerConfig
from litestar_queues.cli import queues
from tests.support.queue import QUICK


class Cli:
    """Runs `litestar queues ...` in this process, for an app that has the test's tasks."""

    def __init__(self, backend, app_options=None, **settings):
        config = QueueConfig(queue_backend=backend, worker=WorkerConfig(**QUICK), **settings)
        self._app = Litestar(plugins=[QueuePlugin(config)], logging_config=None, **app_options or {})

    def run(self, line, exit_code=0):
        found = SimpleNamespace(app=self._app)
        result = CliRunner().invoke(queues, shlex.split(line), obj=found, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    def __call__(self, line, exit_code=0):
        """Return all that the command printed as one line, without the frames around errors."""
        return " ".join(self.run(line, exit_code).output.replace("│", "").split())

    def json(self, line, exit_code=0):
        return json.loads(self.run(f"{line} --json", exit_code).stdout)


@pytest.fixture
def cli(url):
    return Cli(url)


@pytest.fixture
def sqlite_cli(sqlite_url):
    """For what the store has no part in."""
    return Cli(sqlite_url)
