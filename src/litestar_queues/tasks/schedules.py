"""A task's schedule: the options that describe one, and its definition as it is stored."""

from collections.abc import Collection, Mapping, Sequence
from datetime import date, tzinfo
from typing import Any, NamedTuple, TypedDict

import msgspec

from litestar_queues.encoding.signature import Signature
from litestar_queues.errors import ConfigurationError, PayloadError
from litestar_queues.jobs.options import JobTemplate
from litestar_queues.schedules.config import CatchUp, ScheduleConfig
from litestar_queues.schedules.exclusions import IfExcluded
from litestar_queues.schedules.stored import timing_text
from litestar_queues.tasks import identity
from litestar_queues.times import Duration


class TimingOptions(TypedDict, total=False):
    """When a schedule fires. See ``ScheduleConfig``."""

    cron: str | Collection[str] | None
    interval: Duration | None
    rrule: str | None
    timezone: str | tzinfo
    start_at: date | str | None
    end_at: date | str | None
    max_runs: int | None
    exclude: Collection[date | str]
    holidays: str | None
    if_excluded: IfExcluded
    initial_delay: Duration
    jitter: Duration
    catch_up: CatchUp


class ScheduleOptions(TimingOptions, total=False):
    """When a schedule fires, and the arguments of its occurrences."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class ScheduleDefinition(NamedTuple):
    """A schedule as it is stored: its timing as JSON, and the job that each occurrence is."""

    name: str
    timing: str
    template: JobTemplate
    payload: str
    fingerprint: str
    signature: Signature

    def matches(self, timing: str, template: str, payload: str, fingerprint: str = "") -> bool:
        """Whether a stored definition is this one, however the process that stored it ordered its sets and dicts."""
        try:
            stored = msgspec.json.decode(template, type=JobTemplate)
            if identity.is_of_first_release(fingerprint, timing, stored, payload):
                ours = identity.fingerprint(self.timing, self.template, self.payload, self.signature, exact=False)
                return identity.fingerprint(timing, stored, payload, self.signature, exact=False) == ours
            return identity.fingerprint(timing, stored, payload, self.signature) == self.fingerprint
        except (PayloadError, msgspec.DecodeError):
            return False


def timing_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in TimingOptions.__optional_keys__}


def define_schedule(
    template: JobTemplate, signature: Signature, name: str, config: ScheduleConfig, options: Mapping[str, Any]
) -> ScheduleDefinition:
    args, kwargs = options.get("args") or (), options.get("kwargs") or {}
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise ConfigurationError(
            f"args must be a tuple and kwargs a dict, not {type(args).__name__} and {type(kwargs).__name__}. "
            "Write one argument as args=(value,)."
        )
    timing, payload = timing_text(config), signature.encode(args, kwargs)
    fingerprint = identity.fingerprint(timing, template, payload, signature)
    return ScheduleDefinition(name, timing, template, payload, fingerprint, signature)
