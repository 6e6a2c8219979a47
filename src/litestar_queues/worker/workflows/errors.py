"""Which of the errors in a journal an attempt's failure forgets, so that a retry tries those entries afresh.

An error that the workflow has handled stands, since what it did next may depend on it.
"""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from litestar_queues.jobs.journal import Entry


class _Given(NamedTuple):
    error: BaseException
    number: int
    branch: "asyncio.Task[Any] | None"

    @property
    def has_ended_branch(self) -> bool:
        branch = self.branch
        ending = branch.exception() if branch and branch.done() and not branch.cancelled() else None
        return ending is not None and any(each is self.error for each in _chain(ending))


class Errors:
    """The errors that one attempt's steps, waits and calls have given it."""

    def __init__(self) -> None:
        self._given: list[_Given] = []
        self._unheard: set[int] = set()

    def expect(self, entry: Entry) -> None:
        """Note an entry that may come to hold an error which the workflow never hears of."""
        self._unheard.add(entry.number)

    def give(self, entry: Entry, *errors: BaseException) -> None:
        self._unheard.discard(entry.number)
        self._given += (_Given(each, entry.number, asyncio.current_task()) for each in errors)

    def to_forget(self, failure: BaseException) -> tuple[int, ...]:
        """Return the entries whose errors led to a failure, and those that it hid: ``gather`` raises only the first."""
        involved, numbers = {id(each) for each in _chain(failure)}, set[int]()
        for each in self._given:
            if id(each.error) in involved or (numbers and each.has_ended_branch):
                numbers.add(each.number)
        return tuple(numbers | self._unheard) if numbers else ()


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen, left = set(), [error]
    while left:
        if id(each := left.pop()) not in seen:
            seen.add(id(each))
            yield each
            left += [other for other in (each.__cause__, each.__context__) if other is not None]
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
