"""Whether a job or a step that has failed is tried again, and when. No exception is trusted to be well-behaved.

It is, while it has a retry left, unless it raised ``Fail`` or something that ``retry_on`` leaves out. It waits as long
as its ``Retry`` asks, or else for the backoff. A worker counts the wait of a plain retry from the failure. Any other,
and one in a cloud callback, counts from the commit that stores it. That commit ends the job instead if it was cancelled
meanwhile, or if its task's retry budget is spent: see ``store.claiming.retry_budgets``. A failure that the queue's
own database caused has spare retries: see ``worker.execution.outages``.
"""

import random
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import Protocol

import msgspec

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.options import Limits, RunOptions
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.tasks.exceptions import Fail, Retry, Snooze
from litestar_queues.times import micros


class NonRetryable(Exception):
    """Stands for its cause: a failure that another try would only repeat, or must not repeat."""


class Policy(Protocol):
    """A task or a step."""

    retry_on: tuple[type[BaseException], ...] | None
    limits: Limits


def retry_if_allowed(
    failed: Outcome, error: BaseException, request: BaseException | None, options: RunOptions, task: Policy
) -> None:
    """Turn a failure into a retry, if it is to have one. ``request`` is what ``request_among`` found in the error."""
    if type(error) is NonRetryable or issubclass(type(request), Fail):
        return
    if request is None and not _is_listed(error, task.retry_on):
        return
    if failed.job.retry_count >= options.retries:
        if request is not None:
            failed.error = f"{failed.error} (no retry is left; the job has retries={options.retries})"
        return
    delay = _backoff(options, failed.job.retry_count)
    if request is not None:
        with suppress(ConfigurationError):
            delay = validation.seconds(getattr(request, "delay", None), "delay")
    failed.kind, failed.delay, failed.failed_at = OutcomeKind.RETRY, micros(delay), monotonic()
    failed.retry_budget = task.limits.retry_budget


def _backoff(options: RunOptions, retry_count: int) -> float:
    """Return the wait before the next try: doubled each time, plus up to a quarter at random."""
    delay = options.retry_backoff * 2.0 ** min(retry_count, 64) * random.uniform(1, 1.25)
    return min(delay, options.retry_max_delay)


def plain_among(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Return the retries that no budget, schedule or workflow has a say in, and that need no look at the job's row."""
    return [
        each
        for each in outcomes
        if each.kind is OutcomeKind.RETRY
        and not (each.progress or each.retry_budget or each.failed_steps)
        and not (each.job.key or each.job.root_id or each.job.parent_id)
    ]


def waiting_since_failure(plain: list[Outcome], now: int, asked_at: float) -> list[JobRow]:
    """Return the jobs of plain retries as they are to be stored. The store's clock showed ``now`` at ``asked_at``."""
    waiting = [msgspec.structs.replace(each.job) for each in plain]
    for each, job in zip(plain, waiting, strict=True):
        each.apply_to(job, now - micros(asked_at - (each.failed_at or asked_at)))
        job.wait(now)
    return waiting


def request_among(errors: list[BaseException]) -> BaseException | None:
    """Return what a task raised to steer its retry. In a group, a ``Fail`` wins over a ``Retry``."""
    for kind in (Fail, Retry):
        for each in errors:
            if issubclass(type(each), kind):
                return each
    return None


def leaves_of(error: BaseException) -> list[BaseException]:
    if issubclass(type(error), BaseExceptionGroup) and isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves_of(each)]
    return [error]


def _is_listed(error: BaseException, retry_on: tuple[type[BaseException], ...] | None) -> bool:
    """A group counts if it is listed itself, or if every failure in it is."""
    if retry_on is None or issubclass(type(error), retry_on):
        return True
    return all(issubclass(type(each), (*retry_on, Snooze)) for each in leaves_of(error))
