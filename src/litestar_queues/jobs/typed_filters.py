"""A filter of jobs as people type it, on the command line and in the dashboard."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.filters import TIME_RANGES, TIMES, JobFilter, check_filter
from litestar_queues.schedules.parsing import moment


def read_filter(typed: Mapping[str, str], label: Callable[[str], str]) -> tuple[JobFilter, dict[str, str]]:
    """Return the filter, and the mistake in each field that has one. ``label`` gives a field's name for people."""
    match: dict[str, Any] = {}
    mistakes = {}
    for name, text in typed.items():
        try:
            value = _time(name, text, label(name)) if name in TIMES else text
            check_filter({"status": match.get("status"), name: value})
            match[name] = value
        except ConfigurationError as error:
            mistakes[name] = str(error)
    for start, end in TIME_RANGES:
        if start in match and end in match and match[end] < match[start]:
            mistakes[end] = f"{label(end)} is before {label(start)}. Swap the two."
    return cast("JobFilter", match), mistakes


def _time(name: str, text: str, label: str) -> object:
    is_end = name.endswith("until")
    time = moment(text, label, end_of_day=is_end, past=True)
    validation.to_timestamp(time, label)
    # Times are shown in whole seconds, and one that is copied from a job must include that job.
    return time.replace(microsecond=999_999) if time and is_end and not time.microsecond else time
