"""An open database, with the parts that keep state between operations."""

from functools import partial
from typing import Self, TypeVar

from litestar_queues.config.queue import QueueConfig
from litestar_queues.errors import ConfigurationError
from litestar_queues.store.claiming.limits import FreedPlaces
from litestar_queues.store.claiming.retry_budgets import RetryBudgets
from litestar_queues.store.claiming.rivals import FreedKeys
from litestar_queues.store.db.database import Access, DirectDatabase, Scope, Work
from litestar_queues.store.db.group_commit import GroupCommit
from litestar_queues.store.db.location import open_database
from litestar_queues.store.db.migrations import StoredSchema, ensure_schema
from litestar_queues.store.db.sessions import Sessions
from litestar_queues.store.db.sqlite.database import SqliteDatabase
from litestar_queues.store.follow_ups import FollowUps
from litestar_queues.store.jobs.awaited import AwaitedJobs
from litestar_queues.store.jobs.batcher import EnqueueBatcher
from litestar_queues.store.jobs.outbox import Dispatches, Outbox
from litestar_queues.store.jobs.watching import Watchers
from litestar_queues.store.processes.heartbeat import Heartbeat
from litestar_queues.store.schedules.occurrences import Successors
from litestar_queues.store.schedules.sync import ScheduleSync
from litestar_queues.store.workflows import entries
from litestar_queues.store.workflows.trees import Trees
from litestar_queues.tasks.registry import TaskRegistry

T = TypeVar("T")

FOLLOWERS = (Successors, Trees, RetryBudgets, FreedKeys, FreedPlaces, Dispatches)
"""What commits together with a change of a job's state, in the order of their locks."""


class Store:
    def __init__(self, direct: DirectDatabase, schema: StoredSchema, config: QueueConfig, tasks: TaskRegistry) -> None:
        self.direct = direct
        self.outbox = Outbox(direct) if config.cloud else None
        self.database = database = self.outbox or direct
        self.schema = schema
        self.lease = config.worker.lease
        self.batcher = EnqueueBatcher(direct, self.outbox)
        self.step_writes: GroupCommit[entries.Write, bool] = GroupCommit(
            database, lambda writes: database.write_each(entries.save, writes), worth_a_commit=32
        )
        self.heartbeat = Heartbeat(direct, self.lease)
        self.schedule_sync = ScheduleSync(database, tasks, config.on_failure, None if config.cloud else self.heartbeat)
        self.awaited = AwaitedJobs(database)
        self.watchers = Watchers(database)
        self.sessions = Sessions(database, isinstance(direct, SqliteDatabase))

    @classmethod
    async def open(cls, config: QueueConfig, tasks: TaskRegistry) -> Self:
        followers = (*FOLLOWERS, partial(FollowUps, tasks=tasks, alert=config.on_failure))
        database = open_database(config.queue_backend, Scope(config.namespace, followers=followers))
        try:
            if config.cloud:
                if isinstance(database, SqliteDatabase):
                    raise ConfigurationError(
                        f"{type(config.cloud).__name__} needs PostgreSQL, because instances share no disk and lose "
                        f"their own, but the queue is in {database.label}. Set queue_backend= to a postgresql:// URL."
                    )
                database.scope.tasks_on_call = tasks.by_name
            schema = await ensure_schema(database, migrate=config.auto_migrate)
            return cls(database, schema, config, tasks)
        except BaseException:
            await database.close()
            raise

    async def close(self) -> None:
        self.schedule_sync.close()
        self.awaited.close()
        self.watchers.close()
        await self.batcher.finish()
        await self.heartbeat.close()
        await self.database.close()

    async def change(self, work: Work[T], session: object = None, access: Access = Access.TRANSACTION) -> T:
        """Run a write that may give workers something to do, in the caller's transaction if there is a session."""
        if session is not None:
            return await self.sessions.run(session, work)
        result = await self.database.run(work, access)
        self.database.wake()
        self.awaited.nudge()
        return result
