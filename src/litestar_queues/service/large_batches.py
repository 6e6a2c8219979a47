"""A large ``enqueue_many`` on a database server: each part is encoded while the server stores the one before.

With arguments of 330 bytes it is a third faster than one statement, and holds up the loop for a part at a time.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs import enqueue
from litestar_queues.tasks.definition import Task

# The transaction is idle while a part is encoded, so parts are limited in both ways.
_MOST_CALLS, _MOST_TEXT = 1000, 1024 * 1024
_SAMPLE = 10
# Below this much text, one statement outside a transaction is as quick.
_LEAST_TEXT = 1024 * 1024


class StoredPart(NamedTuple):
    payloads: list[str]
    ids: list[int]
    now: int


class LargeBatch:
    def __init__(self, task: Task[..., Any], calls: Sequence[Sequence[Any]], calls_in_a_part: int) -> None:
        self._task = task
        self._calls = calls
        self._starts = range(0, len(calls), calls_in_a_part)
        self._encoded: dict[int, list[str]] = {}

    @classmethod
    def of(cls, task: Task[..., Any], calls: Sequence[Sequence[Any]]) -> "LargeBatch | None":
        """Return ``None`` for a small batch, or for one whose jobs must be put in line together."""
        if len(calls) < 10 * _SAMPLE or task.key is not None or task.selector or task.limits.defer_starts:
            return None
        size = sum(map(len, task.signature.encode_many(calls[:_SAMPLE]))) // _SAMPLE
        return cls(task, calls, min(_MOST_TEXT // size + 1, _MOST_CALLS)) if size * len(calls) > _LEAST_TEXT else None

    async def insert(self, db: Connection) -> list[StoredPart]:
        """This needs a transaction, which a call that does not fit rolls back."""
        stored = []
        for start in self._starts:
            payloads = self._part(start)
            asyncio.get_running_loop().call_soon(self._encode_ahead, start + self._starts.step)
            stored.append(StoredPart(payloads, *await enqueue.insert_alike(db, self._task.template, payloads)))
        return stored

    def _part(self, start: int) -> list[str]:
        if start not in self._encoded:
            calls = self._calls[start : start + self._starts.step]
            self._encoded[start] = self._task.signature.encode_many(calls, first=start)
        return self._encoded[start]

    def _encode_ahead(self, start: int) -> None:
        with suppress(Exception):  # It is raised again when the part's turn comes.
            self._part(start)
