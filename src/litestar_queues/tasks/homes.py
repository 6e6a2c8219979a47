"""Where another process finds a task, or anything else that a module defines."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from litestar_queues.encoding.signature import innermost
from litestar_queues.errors import ConfigurationError

# As in multiprocessing, a script is imported under a second name, so that its `__main__` block does not run again.
_SCRIPT_NAMES = _RUN_AS, _IMPORTED_AS = "__main__", "__mp_main__"


class Home(NamedTuple):
    """A module that a new process can import."""

    name: str
    file: str

    @staticmethod
    def of(module_name: str | None) -> "Home | None":
        module = sys.modules.get(module_name or "")
        file, spec = getattr(module, "__file__", None), getattr(module, "__spec__", None)
        if not module_name or not file or not (spec or os.path.isfile(file)):
            return None
        return Home(spec.name if spec and module_name in _SCRIPT_NAMES else module_name, os.path.abspath(file))

    def load(self) -> ModuleType:
        for name in (self.name, _RUN_AS):
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and os.path.abspath(file) == self.file:
                return sys.modules[name]
        if self.name in _SCRIPT_NAMES:
            return self._load_file(_IMPORTED_AS, _RUN_AS)
        try:
            return importlib.import_module(self.name)
        except ModuleNotFoundError as error:
            if not f"{self.name}.".startswith(f"{error.name}."):
                raise
        return self._load_file(self.name)

    def _load_file(self, name: str, *aliases: str) -> ModuleType:
        loader = importlib.machinery.SourceFileLoader(name, self.file)
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
        module.__file__ = self.file
        sys.modules.update(dict.fromkeys((name, *aliases), module))
        loader.exec_module(module)
        return module


def home_of_task(function: Callable[..., Any], task_name: str) -> Home:
    """Return the module whose import declares the task that is being declared now, or raise if there is none."""
    original = innermost(function)
    frame, callers = inspect.currentframe(), []
    while frame and frame.f_code.co_name != "<module>":
        callers.append(frame.f_globals.get("__package__"))
        frame = frame.f_back
    module_name = frame.f_globals.get("__name__") if frame else None
    is_script, is_top_level = module_name in _SCRIPT_NAMES, set(callers) == {__package__}
    home = Home.of(module_name)
    if not is_top_level and (is_script or home is None):
        cause = "it is declared inside a function. Declare it at the top level of a module"
    elif frame is None or home is None:
        cause = "it is not declared in a file. Move it to a module"
    elif is_script and _RUN_AS not in frame.f_code.co_consts:
        cause = 'that would run the whole script again. Put what the script does under `if __name__ == "__main__":`'
    else:
        return home
    place = f"{original.__qualname__} in {original.__code__.co_filename}, line {original.__code__.co_firstlineno}"
    raise ConfigurationError(
        f"Task {task_name!r} ({place}) has executor='process', but a child process cannot import it: {cause}."
    )
