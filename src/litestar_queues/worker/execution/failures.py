"""What an exception means for a job. Nothing here trusts an exception to be well-behaved."""

import traceback
from contextlib import suppress
from types import TracebackType

import msgspec

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import storable
from litestar_queues.jobs.options import RunOptions
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.tasks import retries
from litestar_queues.tasks.exceptions import Snooze
from litestar_queues.tasks.retries import NonRetryable
from litestar_queues.times import micros
from litestar_queues.worker.execution.outages import SPARE_RETRIES, earns_spare_retry

LONGEST_ERROR = 2000
_LONGEST_TRACEBACK = 20_000
_STACKS_KEPT = 100
# Python shows more of these than their messages: members, source lines or suggestions.
_ELABORATE = (BaseExceptionGroup, SyntaxError, NameError, AttributeError, ImportError)
_stacks: dict[object, str] = {}


class Unfit(Exception):
    """Stands for its cause: the job's arguments, or its propagated values, do not fit this version of the code."""


class Classified(Exception):
    """Stands for its cause, which a child process raised and has already classified."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def cause_of(error: BaseException) -> BaseException:
    is_wrapper = type(error) in (NonRetryable, Unfit, Classified)
    return error.__cause__ if is_wrapper and error.__cause__ is not None else error


def classify_failure(
    job: JobRow, error: BaseException, options: RunOptions, task: retries.Policy, *, has_session: bool = False
) -> Outcome:
    """Return the outcome of an attempt that raised. ``retries`` decides whether a failure is tried again."""
    if type(error) is Classified:
        return error.outcome
    leaves = retries.leaves_of(error)
    if all(issubclass(type(each), Snooze) for each in leaves):
        with suppress(ConfigurationError):
            delay = max(validation.seconds(getattr(each, "delay", None), "delay") for each in leaves)
            return Outcome(job, OutcomeKind.SNOOZED, delay=micros(delay))
    request, cause = retries.request_among(leaves), cause_of(error)
    summary = summary_of(cause if request is None else request)
    outcome = Outcome(job, OutcomeKind.FAILED, error=summary, traceback=_traceback(cause))
    if type(error) is Unfit:
        outcome.kind = OutcomeKind.UNFIT
        return outcome
    is_last = job.retry_count >= options.retries
    if is_last and request is None and all(earns_spare_retry(each, has_session) for each in leaves):
        options = msgspec.structs.replace(options, retries=options.retries + SPARE_RETRIES)
    retries.retry_if_allowed(outcome, error, request, options, task)
    return outcome


def summary_of(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its message could not be made)"
    return storable(f"{type(error).__name__}: {text}".removesuffix(": "), LONGEST_ERROR)


def _traceback(error: BaseException) -> str:
    frames = _from_the_task(error.__traceback__)
    try:
        has_more = error.__cause__ is not None or error.__context__ is not None or hasattr(error, "__notes__")
        if has_more or isinstance(error, _ELABORATE):
            lines = traceback.format_exception(type(error), error, frames)
        else:
            lines = [_stack(frames), _last_line(error)]
    except Exception:
        lines = [_stack(frames), summary_of(error)]
    return storable("".join(lines), _LONGEST_TRACEBACK)


def _last_line(error: BaseException) -> str:
    """As ``traceback.format_exception_only`` gives it, which takes a sixth of the time of a failed attempt."""
    kind, text = type(error), str(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return f"{module}{kind.__qualname__}{text and ': '}{text}\n"


def _stack(frames: TracebackType | None) -> str:
    """In an outage every job fails at the same place, and formatting that is half of what a failed attempt costs."""
    places, frame = [], frames
    while frame:
        places.append((frame.tb_frame.f_code.co_filename, frame.tb_frame.f_code, frame.tb_lasti))
        frame = frame.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _STACKS_KEPT:
            _stacks.clear()
        stack = _stacks[key] = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames)])
    return stack if frames else ""


def _from_the_task(frames: TracebackType | None) -> TracebackType | None:
    """Leave out the worker's own frames, which are the same for every failure and slow to format."""
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__package__")).startswith(__package__):
        frames = frames.tb_next
    return frames
