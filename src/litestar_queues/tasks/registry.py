"""The tasks that one service knows."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, TypeAlias

from litestar_queues import validation
from litestar_queues.encoding.signature import innermost
from litestar_queues.errors import ConfigurationError, UnknownTaskError
from litestar_queues.formatting import brief, suggestion
from litestar_queues.schedules.config import ScheduleConfig
from litestar_queues.tasks.definition import Task, imported_tasks

TaskSource: TypeAlias = "Task[..., Any] | ModuleType | str"


class TaskRegistry:
    """The tasks that a service declares and claims: those in ``sources``, or else every imported task."""

    def __init__(self, sources: Sequence[TaskSource] | None) -> None:
        self._takes_all = sources is None
        self._newest_import: object = None
        self._imported: dict[str, Task[..., Any]] = {}
        self._tasks: dict[str, Task[..., Any]] = {}
        for found in list(imported_tasks.values()) if sources is None else _load(sources):
            known = self._tasks.setdefault(found.name, found)
            if found.origin is not known.origin and not found.origin.repeats(known.origin):
                raise _clash(known, found)
            found.check()
        _check_groups(self._tasks.values())
        for each in self._tasks.values():
            each.origin.was_served = True

    @property
    def by_name(self) -> dict[str, Task[..., Any]]:
        """The tasks. A later import gives a new dict, so holders can tell by identity that theirs is outdated."""
        self._follow_imports()
        return self._tasks

    def _follow_imports(self) -> None:
        if self._newest_import is not (newest := next(reversed(imported_tasks), None)):
            self._newest_import = newest
            # Of two that clash the first stays, and the second cannot be enqueued.
            self._imported = {each.name: each for each in list(imported_tasks.values())[::-1]}
            if self._takes_all and self._imported.keys() != self._tasks.keys():
                self._tasks = self._imported | self._tasks

    def find(self, name: str) -> Task[..., Any] | None:
        """Return the task of this name from the service's own, or else from any that is imported."""
        self._follow_imports()
        return self._tasks.get(name) or self._imported.get(name)

    def declared_schedule(self, name: str) -> ScheduleConfig | None:
        """Return the schedule of this name, if one of the service's tasks declares it."""
        return task.schedule if (task := self.by_name.get(name)) else None

    def resolve(self, task: "Task[..., Any] | str") -> Task[..., Any]:
        """Return the task to enqueue. A process without tasks cannot check a name, so it takes any."""
        if isinstance(task, Task):
            # Workers go by the name, so a namesake that was imported later would run the wrong function.
            known = self._tasks.get(task.name) or (self.by_name.get(task.name) if self._takes_all else None) or task
            if known.function is not task.function and not known.origin.is_same_task(task.origin):
                raise _clash(known, task)
            return task
        if not isinstance(task, str):
            raise UnknownTaskError(f"Expected a task or its name, not {brief(task)}. Decorate it with @task.")
        name = validation.name(task, "A task's name")
        if found := self.find(name):
            return found
        if self.by_name:
            hint = suggestion(name, self.by_name) or " Import its module, or list it in QueueConfig(tasks=)."
            raise UnknownTaskError(f"No task is named {name!r}.{hint}")
        return _stand_in(name)


def _clash(one: Task[..., Any], other: Task[..., Any]) -> ConfigurationError:
    return ConfigurationError(
        f"Two tasks are named {one.name!r}: {one.origin} and {other.origin}. "
        'Give each a name of its own, as in task("name").'
    )


def _check_groups(tasks: Iterable[Task[..., Any]]) -> None:
    first: dict[str, Task[..., Any]] = {}
    for task in tasks:
        other = first.setdefault(task.selector.group, task) if task.selector else task
        if task.selector and other.limits.partition != task.limits.partition:
            raise ConfigurationError(
                f"{other.name!r} and {task.name!r} share the partition group {task.selector.group!r}, but give it "
                "different limits. Give both the same max_concurrent, rate_limit and ordered, or each its own group."
            )


@lru_cache(maxsize=1024)
def _stand_in(name: str) -> Task[..., Any]:
    task = Task(_defined_elsewhere, name, {})
    task.is_stand_in = True
    return task


def _defined_elsewhere(*args: Any, **kwargs: Any) -> Any:
    raise UnknownTaskError("This task is defined in another process, so it can only be enqueued here.")


def _load(sources: Sequence[TaskSource]) -> Iterator[Task[..., Any]]:
    for source in sources:
        if isinstance(source, Task):
            yield source
            continue
        modules = _import_all(source)
        yield from (each for module in modules for each in list(vars(module).values()) if isinstance(each, Task))
        imported = list(imported_tasks.values())
        yield from (each for each in imported if inspect.getmodule(innermost(each.function)) in modules)


def _import_all(source: object) -> list[ModuleType]:
    """Import a module, or a package with everything in it."""
    try:
        root = importlib.import_module(source.strip()) if isinstance(source, str) else source
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise ConfigurationError(f"tasks= names {source!r}, which cannot be imported: {error}.") from error
    if not isinstance(root, ModuleType):
        raise ConfigurationError(f"tasks= takes tasks, modules and module names, not {brief(source)}.")
    inside = pkgutil.walk_packages(getattr(root, "__path__", []), f"{root.__name__}.")
    return [root, *(importlib.import_module(each.name) for each in inside if not each.name.endswith(".__main__"))]
