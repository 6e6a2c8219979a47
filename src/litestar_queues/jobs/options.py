"""The options of a task, of one call, and of a stored job."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import lru_cache, partial
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, get_args

import msgspec

from litestar_queues import validation
from litestar_queues.encoding.codec import encode_metadata
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief, in_words, suggestion
from litestar_queues.times import SECOND, Duration, micros

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

DEFAULT_TIMEOUT = 3600.0
OCCURRENCE_PREFIX = "scheduled:"
_USUAL_DEBOUNCES = 10
_RATE = re.compile(r"([0-9]{1,9})\s*(?:/|per\s)\s*([0-9]{0,6})\s*([a-z]+)")
_RATE_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


class JobOptions(TypedDict, total=False):
    """Options that a task sets for its jobs, and that one call may override."""

    queue: str
    priority: int
    retries: int
    retry_backoff: Duration
    retry_max_delay: Duration
    timeout: Duration | None
    expires: Duration | None
    result_ttl: Duration | None


class CallOptions(JobOptions, total=False):
    """Options of one call, given to ``Task.using``."""

    delay: Duration | None
    run_at: datetime | None
    key: str | None
    debounce: Duration | None
    max_wait: Duration | None
    metadata: Mapping[str, Any] | None
    session: "AsyncSession | Session | None"


class LimitOptions(TypedDict, total=False):
    """Limits on a task across all workers."""

    max_concurrent: int | None
    rate_limit: str | None
    on_excess: Literal["defer", "drop"]
    retry_budget: str | None


class RunOptions(msgspec.Struct, frozen=True):
    """The options that govern a job's attempts, in seconds. An unset timeout is the platform's."""

    retries: int = 0
    retry_backoff: float = 1.0
    retry_max_delay: float = 3600.0
    timeout: float | msgspec.UnsetType | None = msgspec.UNSET
    on_failure: str | None = None
    """The name of the task that follows a final failure."""

    @staticmethod
    @lru_cache(maxsize=4096)
    def stored(*layers: str | None) -> "RunOptions":
        """Read stored options. A later layer overrides an earlier one, unless an edit by hand has spoilt it."""
        try:
            merged = {name: value for layer in layers if layer for name, value in msgspec.json.decode(layer).items()}
            return msgspec.convert(merged, RunOptions)
        except (msgspec.MsgspecError, AttributeError):
            return RunOptions.stored(*layers[:-1])


class Rate(NamedTuple):
    """At most ``amount`` within any ``period`` seconds."""

    amount: int
    period: int

    def __str__(self) -> str:
        return f"{self.amount} per {in_words(self.period)}"


class Limits(NamedTuple):
    max_concurrent: int | None = None
    rate_limit: Rate | None = None
    on_excess: str = "defer"
    retry_budget: Rate | None = None
    partition: "Limits | None" = None
    """Those of each of the task's partitions."""
    ordered: bool = False

    @property
    def restrict_starts(self) -> bool:
        return self.max_concurrent is not None or self.rate_limit is not None

    @property
    def drops_excess(self) -> bool:
        return self.rate_limit is not None and self.on_excess == "drop"

    @property
    def defer_starts(self) -> bool:
        return self.restrict_starts and not self.drops_excess


class Debounce(NamedTuple):
    """A job starts ``quiet`` after the last request for it, or ``max_wait`` after the first. Both are microseconds."""

    quiet: int
    max_wait: int

    @staticmethod
    def build(checked: Mapping[str, Any], key: str | None) -> "Debounce | None":
        quiet, max_wait = checked.get("debounce"), checked.get("max_wait")
        if quiet is None and max_wait is not None:
            raise ConfigurationError("max_wait= bounds a debounce, so give debounce= too.")
        if quiet is None:
            return None
        if key is None:
            raise ConfigurationError("debounce= needs key=, which tells the requests that are for the same thing.")
        if checked.get("delay") is not None or checked.get("run_at") is not None:
            raise ConfigurationError("debounce= sets when the job starts, so leave delay= and run_at= out.")
        if max_wait is not None and max_wait < quiet:
            raise ConfigurationError("max_wait= must be at least as long as debounce=.")
        return Debounce(micros(quiet), micros(_USUAL_DEBOUNCES * quiet if max_wait is None else max_wait))


class JobTemplate(NamedTuple):
    """All that is stored of a new job but its arguments. Times are in microseconds."""

    task_name: str
    queue: str = "default"
    priority: int = 0
    options: str | None = None
    expires: int | None = None
    result_ttl: int | None = None
    metadata: str | None = None
    delay: int = 0
    run_at: int | None = None
    context: str | None = None

    @staticmethod
    def build(task_name: str, checked: Mapping[str, Any]) -> "JobTemplate":
        run_options = {name: checked[name] for name in RunOptions.__struct_fields__ if name in checked}
        expires, result_ttl = checked.get("expires"), checked.get("result_ttl")
        return JobTemplate(
            task_name,
            checked.get("queue", "default"),
            checked.get("priority", 0),
            msgspec.json.encode(run_options).decode() if run_options else None,
            None if expires is None else micros(expires),
            None if result_ttl is None else micros(result_ttl),
            checked.get("metadata"),
            micros(checked.get("delay") or checked.get("debounce") or 0),
            checked.get("run_at"),
        )

    def with_options(self, options: Mapping[str, Any]) -> "JobTemplate":
        """Return this template with other ``JobOptions``."""
        built = JobTemplate.build(self.task_name, options)
        return built._replace(metadata=self.metadata, delay=self.delay, run_at=self.run_at, context=self.context)

    def job_options(self) -> dict[str, Any]:
        """Return the ``JobOptions`` that build this template."""
        durations = {"expires": self.expires, "result_ttl": self.result_ttl}
        in_seconds = {name: None if each is None else each / SECOND for name, each in durations.items()}
        run_options = msgspec.json.decode(self.options or "{}")
        return {"queue": self.queue, "priority": self.priority, **in_seconds, **run_options}


def options_text(checked: Mapping[str, Any]) -> str:
    """Return those of the options that are stored with a task. Equal options give equal text."""
    return msgspec.json.encode({name: checked[name] for name in sorted(checked.keys() & _STORED)}).decode()


def check_options(given: Mapping[str, Any], allowed: frozenset[str]) -> dict[str, Any]:
    """Return options in their plain form, refusing any that is unknown or wrong."""
    checked = {}
    for option, value in given.items():
        if option not in allowed:
            hint = where_it_belongs(option) or suggestion(option, allowed)
            hint = hint or f" The options are {', '.join(sorted(allowed))}."
            raise ConfigurationError(f"Unknown option {brief(option)}.{hint}")
        check = _CHECKS.get(option) if value is not None or option in _REQUIRED else None
        checked[option] = check(value, option) if check else value
    if checked.get("delay") is not None and checked.get("run_at") is not None:
        raise ConfigurationError("Give delay= or run_at=, not both.")
    return checked


def where_it_belongs(option: str) -> str:
    """Return a sentence that says where an option is given, or nothing for a name that is no option."""
    if option in CallOptions.__optional_keys__:
        return f" It goes in my_task.using({option}=...)."
    return f" It goes in @task({option}=...)." if option in _OF_TASKS_ALONE else ""


def _rate(value: object, option: str) -> Rate:
    parts = _RATE.fullmatch(value.strip().lower()) if isinstance(value, str) and len(value) < 100 else None
    rate = Rate(int(parts[1]), int(parts[2] or 1) * _RATE_UNITS.get(parts[3], 0)) if parts else Rate(0, 0)
    if not all(rate):
        raise ConfigurationError(
            f"{option} must be a count above zero per second, minute, hour or day, "
            f"such as '100/m' or '5/10s', not {brief(value)}."
        )
    return rate


def delay_in_seconds(value: object, option: str) -> float:
    """A delay is often a time less now. If that time has passed, the job is due."""
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    return 0.0 if isinstance(amount, int | float) and amount < 0 else validation.seconds(value, option)


def _exception_classes(value: object, option: str) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            given = f"the class {each.__name__}" if isinstance(each, type) else f"a {type(each).__name__}"
            raise ConfigurationError(f"{option} takes exception classes, such as (ConnectionError,), not {given}.")
    return classes


def _key(value: object, option: str) -> str:
    key = validation.name(value, option, validation.MAX_KEY_LENGTH)
    if key.startswith(OCCURRENCE_PREFIX):
        raise ConfigurationError(
            f"Keys that begin {OCCURRENCE_PREFIX!r} belong to schedules; choose another than {brief(key)}."
        )
    return key


_STORED = JobOptions.__optional_keys__ | {"on_failure", "partition", "max_concurrent"}
_OF_TASKS_ALONE = LimitOptions.__optional_keys__ | {"retry_on", "on_failure", "executor", "partition"}
_positive_seconds = partial(validation.seconds, positive=True)
_CHECKS: dict[str, Callable[[Any, str], object]] = {
    "queue": validation.name,
    "priority": partial(validation.integer, least=-validation.MAX_INTEGER),
    "retries": validation.integer,
    "retry_backoff": validation.seconds,
    "retry_max_delay": validation.seconds,
    "timeout": _positive_seconds,
    "expires": _positive_seconds,
    "result_ttl": validation.seconds,
    "delay": delay_in_seconds,
    "run_at": validation.to_timestamp,
    "key": _key,
    "debounce": validation.seconds,
    "max_wait": validation.seconds,
    "metadata": lambda value, _: encode_metadata(value),
    "max_concurrent": partial(validation.integer, least=1),
    "rate_limit": _rate,
    "on_excess": partial(validation.choice, choices=("defer", "drop")),
    "retry_budget": _rate,
    "executor": partial(validation.choice, choices=("process",)),
    "retry_on": _exception_classes,
}
_REQUIRED = {
    name
    for name, kind in (JobOptions.__annotations__ | LimitOptions.__annotations__).items()
    if NoneType not in get_args(kind)
}
"""The options that cannot be ``None``."""
