"""Every task that this process has declared, and whether two of one name are the same task."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType
from typing import Any

from litestar_queues.encoding.signature import innermost

logger = logging.getLogger(__name__)

_real_path = lru_cache(maxsize=1024)(os.path.realpath)


class Declaration:
    """One use of ``@task``. The variants that ``using`` makes share it."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.function = function
        self.was_served = False
        """Whether a service has opened with this task."""
        self._options = options
        original = innermost(function)
        self._place = _real_path(original.__code__.co_filename), original.__qualname__
        self._module_code, self._line = _running_module()
        self._module_file = self._module_code and _real_path(self._module_code.co_filename)

    def __str__(self) -> str:
        path, name = self._place
        return f"{name} in {path}" + (f" (declared from line {self._line})" if path == self._module_file else "")

    def is_same_task(self, other: "Declaration") -> bool:
        """Whether either may run the other's jobs."""
        return other is self or self._is_reimport_of(other) or _do_the_same(self.function, other.function)

    def repeats(self, other: "Declaration") -> bool:
        """Whether nothing is lost by keeping only one of the two."""
        is_alike = _do_the_same(self.function, other.function) and _are_equal(self._options, other._options)
        return is_alike or self._is_reimport_of(other)

    def replaces(self, earlier: "Declaration", name: str) -> bool:
        """Whether this takes the place of an earlier task of its name. If not, the two clash."""
        if self.repeats(earlier):
            return True
        # An app factory, or a test, declares its tasks anew for each service.
        if earlier.was_served and self._place == earlier._place:
            logger.warning("Task %r is declared again, as %s. Services that open from now on use this one.", name, self)
            return True
        return False

    def _is_reimport_of(self, other: "Declaration") -> bool:
        """Whether both come from one file that was run twice: by a reload, or under two module names."""
        is_one_file = (self._place, self._module_file) == (other._place, other._module_file)
        return is_one_file and self._module_code is not other._module_code


def _running_module() -> tuple[CodeType | None, int]:
    """Return the code of the module whose top level is running, which each import makes anew, and its line."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return (frame.f_code, frame.f_lineno) if frame else (None, 0)


def _do_the_same(one: Any, other: Any) -> bool:
    return one is other or _are_equal(_behaviour(one), _behaviour(other))


def _behaviour(function: Any) -> Any:
    """Return all that tells apart the functions that one factory makes."""
    if isinstance(function, partial):
        return _behaviour(function.func), function.args, function.keywords
    if not inspect.isfunction(function):
        return function
    # Cells compare by what they hold.
    code = id(function.__code__)
    return code, function.__closure__, function.__defaults__, function.__kwdefaults__, function.__annotations__


def _are_equal(one: Any, other: Any) -> bool:
    with suppress(Exception):  # These are the app's objects, and an array's `==` has no truth value.
        return bool(one == other)
    return False
