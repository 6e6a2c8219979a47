"""Parts of a job or a schedule as the command line and the dashboard both show them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import msgspec

from litestar_queues.jobs.records import Failure
from litestar_queues.jobs.schedule_reports import ScheduleInfo


def as_call(arguments: Mapping[str, Any]) -> str:
    """Return masked arguments on one line, in the form that a search takes."""
    return ", ".join(f"{name}={msgspec.json.encode(value).decode()}" for name, value in arguments.items())


def zone_shown(schedule: ScheduleInfo) -> str:
    return schedule.timezone if schedule.config else "UTC"


def attempt_numbers(failures: Sequence[Failure]) -> list[int]:
    """Number the attempts right through. The stored numbers start again when a job is retried by hand."""
    return list(accumulate((each.attempt for each in failures), lambda before, stored: max(before + 1, stored)))
