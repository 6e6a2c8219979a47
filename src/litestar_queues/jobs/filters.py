"""Which jobs a listing, a count or a bulk change is about."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief
from litestar_queues.jobs.states import JobStatus


class JobFilter(TypedDict, total=False):
    """Which jobs to match.

    ``since`` and ``until`` bound the time at which a job was created. ``error`` matches the failed jobs whose error
    begins with it.
    """

    task_name: str | None
    status: JobStatus | str | None
    queue: str | None
    key: str | None
    schedule_name: str | None
    error: str | None
    since: datetime | None
    until: datetime | None


def check_filter(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the filters that are set, with their values as they are stored."""
    checked: dict[str, Any] = {}
    for name, value in sorted(given.items()):
        if name not in JobFilter.__optional_keys__:
            known = ", ".join(JobFilter.__annotations__)
            raise ConfigurationError(f"Jobs cannot be filtered by {brief(name)}. The filters are {known}.")
        if value is None:
            continue
        if name == "status":
            checked[name] = validation.choice(value, name, map(str, JobStatus))
        elif name in ("since", "until"):
            checked[name] = validation.to_timestamp(value, name)
        else:
            checked[name] = validation.name(value, name, validation.MAX_KEY_LENGTH)
    if "error" in checked and checked.setdefault("status", "failed") != "failed":
        raise ConfigurationError("error= matches only failed jobs. Leave out status=, or make it 'failed'.")
    return checked
