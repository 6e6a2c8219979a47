"""Creates Cloud Tasks that call the app back, and asks after them."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

from litestar_queues.cloud.google import TRANSIENT, GoogleApi, GoogleError
from litestar_queues.config.cloud import CloudTasksConfig

CREATES_PER_SECOND = 500
BURST = 50


class CloudTasks:
    def __init__(self, config: CloudTasksConfig) -> None:
        self.config = config
        self.api = GoogleApi(config)
        self._next_create_at = 0.0

    def queue_path(self, queue: str | None) -> str:
        return self.config.queue_paths.get(queue or "", self.config.queue_path)

    def task_name(self, queue: str | None, *identity: object) -> str:
        """The same name for the same identity. It is a hash, because Google slows down on sequential names."""
        digest = hashlib.sha256(msgspec.json.encode([self.config.service_url, *identity])).hexdigest()
        return f"{self.queue_path(queue)}/tasks/{digest}"

    async def create(self, name: str, route: str, message: msgspec.Struct, at: datetime) -> bool:
        """Create a task, or return ``False`` if its name has been used. The name makes a second try harmless."""
        task = {
            "name": name,
            "scheduleTime": at.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "dispatchDeadline": f"{self.config.dispatch_deadline_seconds:.0f}s",
            "httpRequest": {
                "url": self.config.service_url + route,
                "httpMethod": "POST",
                "headers": {"Content-Type": "application/json"},
                "body": base64.b64encode(msgspec.json.encode(message)).decode(),
                "oidcToken": {"serviceAccountEmail": self.config.service_account, "audience": self.config.audience},
            },
        }
        try:
            return await self._post(name, task)
        except GoogleError as error:
            if error.status not in TRANSIENT:
                raise
        return await self._post(name, task)

    async def is_alive(self, name: str) -> bool:
        """Whether Google still means to deliver this task."""
        return await self.api.call("GET", name, none_if="NOT_FOUND") is not None

    async def _post(self, name: str, task: Mapping[str, object]) -> bool:
        await self._throttle()
        created = await self.api.call("POST", name.rpartition("/")[0], {"task": task}, none_if="ALREADY_EXISTS")
        return created is not None

    async def _throttle(self) -> None:
        now = time.monotonic()
        self._next_create_at = max(self._next_create_at, now - BURST / CREATES_PER_SECOND) + 1 / CREATES_PER_SECOND
        if self._next_create_at > now:
            await asyncio.sleep(self._next_create_at - now)
