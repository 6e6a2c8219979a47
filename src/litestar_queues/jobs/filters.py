"""Which jobs a listing, a count or a bulk change is about."""

from collections.abc import Iterator, Mapping
from datetime import date, datetime
from enum import Enum
from typing import Any, TypedDict
from uuid import UUID

import msgspec

from litestar_queues import validation
from litestar_queues.encoding.masking import MASK, masked
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief
from litestar_queues.jobs.causes import cause_of
from litestar_queues.jobs.partitions import as_text
from litestar_queues.jobs.states import JobStatus

TIME_RANGES = (("since", "until"), ("finished_since", "finished_until"))
TIMES = tuple(name for bounds in TIME_RANGES for name in bounds)
OF_FAILURES = ("error", "cause")


class JobFilter(TypedDict, total=False):
    """Which jobs to match. No filter matches on a value that is masked.

    Attributes:
        search: A job's id, or part of its key, its error or a value in its arguments, in any letter case.
            ``name=value`` matches an argument, or a field of one, that has exactly that value.
        partition: The value that names a partition, in any task or group.
        parent: The id of a job: its children, and the jobs that follow its failure.
        error: The failed jobs whose error begins with this.
        cause: The failed jobs of one cause, as ``failure_groups`` names it.
        since: With ``until``, bounds the time at which a job was created.
        finished_since: With ``finished_until``, bounds the time at which it ended.
    """

    search: str | None
    task_name: str | None
    status: JobStatus | str | None
    queue: str | None
    key: str | None
    partition: str | int | UUID | date | Enum | None
    schedule_name: str | None
    error: str | None
    parent: int | str | None
    cause: str | None
    since: datetime | None
    until: datetime | None
    finished_since: datetime | None
    finished_until: datetime | None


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
        elif name == "parent":
            checked[name] = validation.job_id(value)
        elif name == "partition":
            checked[name] = as_text(value) or validation.name(value, name)
        elif name in TIMES:
            checked[name] = validation.to_timestamp(value, name)
        else:
            checked[name] = validation.name(value, name, validation.MAX_KEY_LENGTH)
    for name in checked.keys() & OF_FAILURES:
        if checked.setdefault("status", "failed") != "failed":
            raise ConfigurationError(f"{name}= matches only failed jobs. Leave out status=, or make it 'failed'.")
    return checked


def fits_error(error: str, match: Mapping[str, Any]) -> bool:
    """Whether a stored error passes ``error`` and ``cause``."""
    if "error" in match and not masked(error).startswith(match["error"]):
        return False
    return "cause" not in match or cause_of(error) == match["cause"]


def id_in(search: str) -> int | None:
    digits = search.removeprefix("#")
    return int(digits) if digits.isascii() and digits.isdecimal() and len(digits) < 19 else None


def value_in(search: str) -> str:
    """Return the part of a search that every job which it finds by text must contain."""
    return search.rpartition("=")[2].strip(" \"'")


def is_found(shown: Mapping[str, Any], search: str) -> bool:
    """Whether a search finds a job. It looks at what ``to_dict`` shows, so that it cannot reveal a secret."""
    if shown["id"] == id_in(search):
        return True
    wanted = search.casefold()
    argument = wanted.rpartition("=")[0].strip(), value_in(wanted)
    texts = [*_values("", [shown["key"] or "", shown["error"] or ""]), *_values("", shown["arguments"])]
    return any(
        (name and (name, text) == argument) or any(wanted in part for part in text.split(MASK)) for name, text in texts
    )


def _values(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each plain value that is not masked, as text in lower case, with the nearest name above it."""
    if isinstance(value, dict | list):
        for inner_name, inner in value.items() if isinstance(value, dict) else ((name, each) for each in value):
            yield from _values(inner_name, inner)
    elif value != MASK:
        yield name.casefold(), (value if isinstance(value, str) else msgspec.json.encode(value).decode()).casefold()
