"""A step's error as JSON and back, so that a replay raises what the first run did."""

import pkgutil
from contextlib import suppress
from typing import Any

import msgspec

from litestar_queues.encoding.codec import UNTYPED
from litestar_queues.formatting import storable
from litestar_queues.tasks.exceptions import StepFailed
from litestar_queues.worker.execution.failures import LONGEST_ERROR


class _Stored(msgspec.Struct, omit_defaults=True):
    error_type: str
    message: str
    path: str | None = None
    parts: str | None = None
    """The arguments and attributes that rebuild it."""


def keep(step_name: str, error: Exception) -> tuple[str, Exception]:
    """Return what to store of an error, and what to raise now: the error itself only if a replay can rebuild it."""
    kind = type(error)
    stored = _Stored(kind.__name__, "(its message could not be made)")
    with suppress(Exception):  # An error runs its own code for each of these.
        stored.message = storable(str(error), LONGEST_ERROR)
        arguments = error.__reduce__()[1] if isinstance(error, OSError) else error.args
        parts = UNTYPED.encode([list(arguments), vars(error)])
        whole = msgspec.structs.replace(stored, path=f"{kind.__module__}:{kind.__qualname__}", parts=parts)
        if type(rebuilt := _rebuild(whole)) is kind and str(rebuilt) == str(error):
            return msgspec.json.encode(whole).decode(), error
    stand_in = StepFailed(step_name, stored.error_type, stored.message)
    stand_in.__cause__ = error
    return msgspec.json.encode(stored).decode(), stand_in


def restore(step_name: str, text: str) -> Exception:
    stored = msgspec.json.decode(text, type=_Stored)
    with suppress(Exception):  # A deploy may have changed or removed the class.
        if stored.path:
            return _rebuild(stored)
    return StepFailed(step_name, stored.error_type, stored.message)


def _rebuild(stored: _Stored) -> Exception:
    kind: Any = pkgutil.resolve_name(stored.path or "")
    if not issubclass(kind, Exception):
        raise TypeError(f"{stored.path} is no exception.")
    arguments, attributes = UNTYPED.decode(stored.parts or "")
    # Its own __init__ often takes other arguments than it passes on, so that of its built-in base is used.
    error: Exception = kind.__new__(kind, *arguments)
    next(each for each in kind.__mro__ if each.__module__ == "builtins").__init__(error, *arguments)
    vars(error).update(attributes)
    return error
