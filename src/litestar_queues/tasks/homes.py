"""Where another process finds a task, or anything else that a module defines."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from litestar_queues.encoding.signature import innermost
from litestar_queues.errors import ConfigurationError

# As in multiprocessing, a script is imported under a second name, so that its `__main__` block does not run again.
SCRIPT_NAMES = _RUN_AS, _IMPORTED_AS = "__main__", "__mp_main__"

being_loaded: list["Home"] = []


class Home(NamedTuple):
    """A module that a new process can import."""

    name: str
    file: str
    package: str | None

    @staticmethod
    def of(module_name: str | None) -> "Home | None":
        names = getattr(sys.modules.get(module_name or ""), "__dict__", {})
        file = names.get("__file__")
        if not (module_name and file and (names.get("__spec__") or os.path.isfile(file))):
            return None
        return Home(module_name, os.path.abspath(file), names.get("__package__"))

    @property
    def is_unguarded_script(self) -> bool:
        """Whether importing it would do again all that running it did."""
        if self.name not in SCRIPT_NAMES:
            return False
        with suppress(OSError):
            return _RUN_AS.encode() not in Path(self.file).read_bytes()
        return True

    def loaded(self) -> ModuleType | None:
        module = sys.modules.get(_RUN_AS if self.name in SCRIPT_NAMES else self.name)
        return module if hasattr(module, "__file__") else None

    def load(self) -> ModuleType:
        being_loaded.append(self)
        try:
            return self.loaded() or self._import()
        finally:
            being_loaded.remove(self)

    def _import(self) -> ModuleType:
        if self.name in SCRIPT_NAMES:
            return self._run_file(_IMPORTED_AS, _RUN_AS)
        try:
            return importlib.import_module(self.name)
        except ModuleNotFoundError as error:
            if not f"{self.name}.".startswith(f"{error.name}."):
                raise
        return self._run_file(self.name)  # It was loaded by its path, as pytest can do.

    def _run_file(self, name: str, *aliases: str) -> ModuleType:
        module = ModuleType(name)
        module.__file__, module.__package__ = self.file, self.package
        sys.modules.update(dict.fromkeys((name, *aliases), module))
        SourceFileLoader(name, self.file).exec_module(module)
        return module


class Reference(NamedTuple):
    """A name in a module."""

    home: Home
    name: str

    @staticmethod
    def to(value: object) -> "Reference | None":
        """Return the name under which a function or a class can be imported, if there is one."""
        home = Home.of(getattr(value, "__module__", None))
        if home and not home.is_unguarded_script:
            reference = Reference(home, getattr(value, "__qualname__", ""))
            with suppress(AttributeError):
                return reference if reference.load() == value else None
        return None

    def load(self) -> Any:
        return reduce(getattr, self.name.split("."), self.home.load())


def home_of_task(function: Callable[..., Any], task_name: str) -> Home:
    """Return the module whose import declares the task that is being declared now, or raise if there is none."""
    original = innermost(function)
    frame, callers = inspect.currentframe(), []
    while frame and frame.f_code.co_name != "<module>":
        callers.append(frame.f_globals.get("__package__"))
        frame = frame.f_back
    module_name = frame.f_globals.get("__name__") if frame else None
    is_script = module_name in SCRIPT_NAMES
    is_top_level = set(callers) == {__package__} or (frame is not None and _is_decorating(frame, original.__code__))
    home = Home.of(module_name)
    if not is_top_level and (is_script or home is None):
        cause = "it is declared inside a function. Declare it at the top level of a module"
    elif home is None:
        cause = "it is not declared in a file. Move it to a module"
    elif home.is_unguarded_script:
        cause = 'that would run the whole script again. Put what the script does under `if __name__ == "__main__":`'
    else:
        return home
    place = f"{original.__qualname__} in {original.__code__.co_filename}, line {original.__code__.co_firstlineno}"
    raise ConfigurationError(
        f"Task {task_name!r} ({place}) has executor='process', but a child process cannot import it: {cause}."
    )


def _is_decorating(module: FrameType, function: CodeType) -> bool:
    """Whether a module is at a function's definition, as it is while a decorator of the app's own calls ``task``."""
    last_line = max(line or 0 for _, _, line in function.co_lines())
    is_one_file = module.f_code.co_filename == function.co_filename
    return is_one_file and function.co_firstlineno <= module.f_lineno <= last_line
