"""The live objects that cross between a worker and its child: what a call of the service takes, returns or raises.

Tasks and the service do not cross. Each side puts its own in their place.
"""

import inspect
import io
import pickle
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias

from litestar_queues.encoding.signature import innermost
from litestar_queues.errors import PayloadError, QueueError
from litestar_queues.jobs.results import TaskResults
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.homes import SCRIPT_NAMES, Home

FindTask: TypeAlias = Callable[[str, Home | None], Task[..., Any] | None]

_SERVICE = "service"


class Pickling:
    def __init__(self, service: object, find_task: FindTask) -> None:
        self.service = service
        self.find_task = find_task

    def dumps(self, value: object) -> bytes:
        try:
            _Pickler(file := io.BytesIO(), self).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise PayloadError(f"A value cannot pass between a task's process and its worker: {error}.") from None
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self).load()

    def dump_error(self, error: BaseException) -> bytes:
        with suppress(Exception):
            return self.dumps(error)
        return self.dumps(QueueError(f"A {type(error).__name__} was raised, which cannot be pickled."))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, side: Pickling) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._side = side

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Task):
            return value.name, Home.of(innermost(value.function).__module__), _set_by_using(value)
        return _SERVICE if value is self._side.service else None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Iterator | KeysView | ValuesView | ItemsView | TaskResults):
            return list, (list(value),)
        kind: Any = type(value)
        # Pickle would call the class with `args`, which are seldom what an `__init__` of its own takes.
        if isinstance(value, BaseException) and _has_own_init(kind):
            return _rebuild_error, (kind, value.args), vars(value)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, side: Pickling) -> None:
        super().__init__(file)
        self._side = side

    def persistent_load(self, identity: Any) -> object:
        if identity == _SERVICE:
            return self._side.service
        name, home, settings = identity
        task = self._side.find_task(name, home)
        if task and settings:
            vars(task := task.using()).update(settings)
        return task

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("__main__" if module in SCRIPT_NAMES else module, name)


def _set_by_using(task: Task[..., Any]) -> dict[str, Any]:
    declared = task._declared or task
    return {
        name: value
        for name, value in vars(task).items()
        if not isinstance(getattr(Task, name, None), cached_property)
        and value is not declared
        and value is not getattr(declared, name, None)
    }


def _rebuild_error(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    return kind.__new__(kind, *args)


def _has_own_init(kind: Any) -> bool:
    is_ordinary = kind.__reduce__ is BaseException.__reduce__ and not issubclass(kind, BaseExceptionGroup)
    return is_ordinary and inspect.isfunction(kind.__init__)
