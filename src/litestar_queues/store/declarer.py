"""A process's side of declared schedules: it stores them, vouches for them while it lives, and reacts to others."""

import asyncio
import logging
from contextvars import Context
from uuid import uuid4

from litestar_queues.errors import StoreError
from litestar_queues.store import declarations, occurrences
from litestar_queues.store.database import Database
from litestar_queues.store.declarations import Declared, Standing
from litestar_queues.store.presence import Presence
from litestar_queues.store.processes import Member, Renewal
from litestar_queues.tasks.registry import TaskRegistry

logger = logging.getLogger(__name__)

_REPAIRED_AT_ONCE = 1000


class Declarer:
    """``presence`` is ``None`` where processes do not stay alive, and so cannot vouch for anything."""

    def __init__(self, database: Database, tasks: TaskRegistry, presence: Presence | None) -> None:
        self._database = database
        self._tasks = tasks
        self._presence = presence
        self._id = uuid4().hex
        self._introduced: declarations.Code | None = None
        self._declarers_seen: tuple[int, int] | None = None
        self._reacting: asyncio.Task[None] | None = None
        self._repaired_up_to = ""
        if presence:
            presence.observers.append(self._on_renewal)

    @property
    def standing_in_maintenance(self) -> Standing | None:
        """Where nothing stays alive, only maintenance runs show which code serves. A start-up shows nothing."""
        return None if self._presence else Standing.BY_VOTE

    async def declare(self, standing: Standing | None = None) -> Declared:
        """Store this code's schedules where they hold, in a fixed number of statements."""
        code = {name: task.declaration for name, task in self._tasks.by_name.items()}
        if is_new := code != self._introduced:
            await self._introduce(code)
        found = await self._database.read(declarations.compare, code)
        if found.unsettled:
            if standing is None:
                standing = Standing.UNOPPOSED if self._presence and self._presence.is_steady else Standing.NEVER
            unsettled = {name: code[name] for name in found.unsettled}
            problems = await self._database.write(declarations.reconcile, unsettled, standing)
            self._database.wake()
            found = await self._database.read(declarations.compare, code)
            found.settled, found.problems = len(unsettled) - len(found.unsettled), problems
        for name in found.deleted if is_new else ():
            logger.warning("The declared schedule %r was deleted, and stays so until it is resumed or changed.", name)
        return found

    async def repair(self) -> tuple[int, list[str], bool]:
        """Create one batch of missing occurrences. Return how many, what stood in the way, and whether more remain."""
        names = await self._database.read(occurrences.find_vacant, self._repaired_up_to, _REPAIRED_AT_ONCE)
        problems = await self._database.write(occurrences.repair, names) if names else []
        # Going on from the last name keeps schedules that cannot be repaired from crowding out the rest.
        self._repaired_up_to = names[-1] if len(names) == _REPAIRED_AT_ONCE else ""
        if len(names) > len(problems):
            self._database.wake()
        return len(names) - len(problems), problems, bool(self._repaired_up_to)

    def close(self) -> None:
        self._introduced = None
        if self._reacting:
            self._reacting.cancel()

    async def _introduce(self, code: declarations.Code) -> None:
        if self._presence:
            await self._presence.announce(Member(self._id, declares=declarations.fingerprints(code)))
        if None in code.values():
            await self._database.write_each(declarations.note_unscheduled, code)
        self._introduced = code

    def _on_renewal(self, renewal: Renewal) -> None:
        if self._presence and not self._presence.is_steady:
            self._declarers_seen = None  # Others may have taken this process for gone.
        is_idle = self._reacting is None or self._reacting.done()
        if is_idle and self._introduced is not None and renewal.declarers != self._declarers_seen:
            self._reacting = self._database.loop.create_task(self._react(renewal), context=Context())

    async def _react(self, renewal: Renewal) -> None:
        was_steady = self._presence and self._presence.is_steady
        try:
            found = await self.declare()
        except StoreError as error:
            logger.warning("Schedules could not be checked; trying again. %s", error)
            return
        if was_steady or not found.unsettled:
            self._declarers_seen = renewal.declarers
