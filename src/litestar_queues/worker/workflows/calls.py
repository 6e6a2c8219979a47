"""A workflow's call of child jobs, from their start to their results."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

import msgspec

from litestar_queues.encoding.codec import why_unkept
from litestar_queues.errors import ConfigurationError, PayloadError
from litestar_queues.jobs.journal import MAX_CHILDREN, Entry, Wait
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.workflows import children, entries
from litestar_queues.store.workflows.children import Child
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.exceptions import ChildFailed
from litestar_queues.worker.workflows.arguments import meaning
from litestar_queues.worker.workflows.journal import POLL_INTERVAL, Journal

_Failures = dict[int, tuple[str, str | None]]
"""The status and error of each child that did not complete, by id. They stand even if the child is retried later."""


class Call:
    def __init__(self, journal: Journal, task: Task[..., Any], payloads: list[str]) -> None:
        if task.key is not None or task.session is not None:
            raise ConfigurationError(
                f"A child of {task.name!r} belongs to its parent alone and commits with it, so it takes neither key= "
                "nor session=. Enqueue such a job from a step."
            )
        self._journal = journal
        self._task = task
        self._payloads = payloads
        self._digest = blake2b("\n".join(sorted(payloads)).encode(), digest_size=16).hexdigest()
        self._meaning = partial(meaning, task.signature)

    async def results(self, *, return_exceptions: bool) -> list[Any]:
        journal, name, digest = self._journal, self._task.name, self._digest
        if not self._payloads:
            journal.enter()
            return []
        entry = journal.recall("call", name, digest) or await journal.find("call", name, digest, self._is_same)
        if entry.state in ("open", "void"):
            journal.errors.expect(entry)
        if entry.children is None or entry.state == "void":
            await self._start(entry)
        found = await (self._join(entry, return_exceptions) if entry.state == "open" else self._read(entry))
        ended, failures = self._in_input_order(found), msgspec.json.decode(entry.result or "{}", type=_Failures)
        first = [each.id for each in ended if each.id in failures][: None if return_exceptions else 1]
        errors = await self._errors(first, failures) if first else {}
        if errors and not return_exceptions:
            journal.raise_from(entry, errors[first[0]])
        if len(ended) != len(self._payloads):
            await journal.fail(f"Children of {self._task.name!r} were removed from the store. Enqueue a new job.")
        journal.leave(entry)
        journal.errors.give(entry, *errors.values())  # The workflow may raise one of them.
        return [errors.get(each.id) or self._result(each) for each in ended]

    async def _read(self, entry: Entry) -> list[Child]:
        journal = self._journal
        return await journal.persist(lambda: journal.database.read(children.read, journal.job.id, entry.number))

    async def _is_same(self, entry: Entry) -> bool:
        if entry.children != len(self._payloads):
            return False
        stored = Counter(self._meaning(each.payload) for each in await self._read(entry))
        return stored == Counter(map(self._meaning, self._payloads))

    async def _start(self, entry: Entry) -> None:
        journal, job = self._journal, self._journal.job
        if entry.children is None:
            await self._check_not_behind_parent()
            journal.children += len(self._payloads)
            if journal.children > MAX_CHILDREN:
                await journal.fail(f"A job may have {MAX_CHILDREN:,} children. Give each more of the work.")
        entry.state, entry.result, entry.error, entry.children = "open", None, None, len(self._payloads)
        insert = journal.service.child_writer(self._task, self._payloads)
        start = partial(children.start, write=entries.Write(job, entry), insert=insert)
        while not await journal.write(lambda: journal.service.store.change(start)):
            await self._wait(entry)

    async def _wait(self, entry: Entry) -> None:
        await self._journal.branches.park(Wait("children", entry.name, None, entry.number), POLL_INTERVAL)

    async def _check_not_behind_parent(self) -> None:
        task, journal, job = self._task, self._journal, self._journal.job
        if not (task.partition and task.partition.ordered):
            return
        read = partial(journal.database.read, children.lineage, job=job.id)
        lineage = await journal.persist(read) if job.is_child else []
        held = {job.partition_key, *(key for _, key in lineage)} - {None}
        if held and not held.isdisjoint(map(task.partition_key, self._payloads)):
            await journal.fail(
                f"A child of {task.name!r} would wait for ever behind its parent, or a job above that, which holds "
                "their ordered partition. Make it a step, or give it a partition of its own."
            )

    async def _join(self, entry: Entry, return_exceptions: bool) -> list[Child]:
        journal = self._journal
        read = partial(journal.database.read, children.if_all_ended, journal.job.id, entry.number)
        while (found := await journal.persist(read)) is None:
            await self._wait(entry)
        failures = {each.id: (each.status, each.error) for each in found if each.status != "completed"}
        entry.state = "failed" if failures and not return_exceptions else "completed"
        entry.result = msgspec.json.encode(failures).decode()
        entry.error = f"{len(failures):,} of {len(found):,} did not complete." if failures else None
        # The cancel that ended the children may be this job's own, which its worker has yet to notice.
        await (journal.save_unless_cancelled if failures else journal.save)(entry)
        return found

    def _in_input_order(self, found: list[Child]) -> Sequence[Child]:
        if [each.payload for each in found] == self._payloads:
            return found
        is_reworded = {each.payload for each in found} != set(self._payloads)
        key: Callable[[str], Hashable] = self._meaning if is_reworded else str
        alike = defaultdict(list)
        for child in reversed(found):
            alike[key(child.payload)].append(child)
        return [same.pop() for payload in self._payloads if (same := alike[key(payload)])]

    async def _errors(self, ids: list[int], failures: _Failures) -> dict[int, ChildFailed]:
        journal, errors = self._journal, {}
        for row, now in await journal.persist(lambda: journal.database.read(job_rows.get_jobs, ids)):
            row.status, row.error = failures[row.id]
            errors[row.id] = ChildFailed(journal.service.record_of(row, now))
        return errors

    def _result(self, child: Child) -> Any:
        if child.result is None:
            return None
        if reason := why_unkept(child.result):
            raise PayloadError(f"Job {child.id} completed, but its result was not kept. {reason}")
        return self._task.signature.result.decode(child.result)
