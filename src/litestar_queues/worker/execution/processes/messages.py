"""What a worker and its child say to each other. A job's arguments and result cross as the JSON that is stored."""

import struct
from typing import Any, NamedTuple, TypeAlias

import msgspec

from litestar_queues.jobs.outcomes import Outcome
from litestar_queues.jobs.rows import JobRow
from litestar_queues.tasks.homes import Home, Reference

LENGTH = struct.Struct("!Q")
NO_JOB = JobRow("", 0, 0, "", "", 0, None, 0, 0)


class ProviderRecipe(NamedTuple):
    function: Reference
    use_cache: bool
    sync_to_thread: bool | None


class Recipe(NamedTuple):
    """What a child imports to run a task."""

    home: Home
    providers: dict[str, ProviderRecipe]
    variables: list[list[Reference]]
    """The names that each propagated context variable has."""
    signature_namespace: dict[str, Reference]


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Run(_Message):
    """Run a job. The recipe and the log levels are left out if the child has them."""

    job: tuple[Any, ...]
    """A ``JobRow``'s fields, unchecked as they are in the worker: SQLite gives numbers for booleans."""
    parent: bytes | None
    context: str | None
    recipe: Recipe | None
    log_levels: dict[str, int] | None


class Reply(_Message):
    call_id: int
    value: bytes
    is_error: bool


class Ready(_Message):
    """The child has started, and can take a job."""


class Begun(_Message):
    """The child has imported the task, and calls it now."""


class Progressed(_Message):
    progress: str | None


class Logged(_Message):
    attributes: dict[str, Any]


class Call(_Message):
    """Call a method of the worker's service. For a generator, each call with one ``stream_id`` takes the next item."""

    call_id: int
    method: str
    arguments: bytes
    context: str | None
    stream_id: int | None


class CloseStream(_Message):
    stream_id: int


class CancelCall(_Message):
    call_id: int


class Returned(_Message):
    result: str | None


class Raised(_Message):
    outcome: Outcome
    """With ``NO_JOB``, since the worker has the job."""
    error: bytes
    has_left_work: bool
    """Whether coroutines that it started still run, as the rest of a ``gather`` does."""


class NotLoaded(_Message):
    """The task could not be imported."""

    cause: str
    traceback: str


Ending: TypeAlias = Returned | Raised | NotLoaded
ToChild: TypeAlias = Run | Reply
ToWorker: TypeAlias = Ready | Begun | Progressed | Logged | Call | CancelCall | CloseStream | Ending

read_in_child = msgspec.msgpack.Decoder(ToChild).decode
read_in_worker = msgspec.msgpack.Decoder(ToWorker).decode


def framed(message: ToChild | ToWorker) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
