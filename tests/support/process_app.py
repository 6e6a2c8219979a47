"""An app with process tasks, for real servers to load."""

from litestar import Litestar
from litestar.logging import LoggingConfig

from litestar_queues import QueueConfig, QueuePlugin
from tests.support.process_tasks import describe, stuck

# Litestar's default handler writes from a thread, which a fork by `gunicorn --preload` does not have.
logging_config = LoggingConfig(root={"handlers": ["console"], "level": "INFO"})
app = Litestar(logging_config=logging_config, plugins=[QueuePlugin(QueueConfig(tasks=[describe, stuck]))])
