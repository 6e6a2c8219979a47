"""The ``@task`` decorator and the ``Task`` that it makes."""

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, Self, TypeVar, Unpack, overload
from weakref import WeakSet

from litestar_queues import validation
from litestar_queues.encoding.codec import merge_metadata
from litestar_queues.encoding.signature import Signature, UnresolvedAnnotationError, innermost
from litestar_queues.errors import ConfigurationError, PayloadError
from litestar_queues.formatting import brief
from litestar_queues.jobs.options import (
    CallOptions,
    Debounce,
    JobOptions,
    JobTemplate,
    LimitOptions,
    Limits,
    check_options,
    options_text,
    where_it_belongs,
)
from litestar_queues.jobs.partitions import Partition, Selector
from litestar_queues.schedules.config import ScheduleConfig
from litestar_queues.tasks import map_types
from litestar_queues.tasks.context import current_workflow, running_service
from litestar_queues.tasks.declarations import Declaration
from litestar_queues.tasks.follow_ups import check_takes_same_arguments
from litestar_queues.tasks.homes import home_of_task
from litestar_queues.tasks.schedules import ScheduleDefinition, ScheduleOptions, define_schedule, timing_options

if TYPE_CHECKING:
    from litestar_queues.jobs.results import TaskResult

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


class TaskOptions(JobOptions, LimitOptions, ScheduleOptions, total=False):
    """Everything that ``@task`` takes."""

    executor: Literal["process"] | None

    retry_on: type[BaseException] | Sequence[type[BaseException]] | None
    on_failure: "Task[..., Any] | None"
    partition: Partition | None


imported_tasks: dict[Declaration, "Task[..., Any]"] = {}
"""Every task of this process, oldest first. Importing a module again replaces its tasks."""
_declared_as: defaultdict[str, WeakSet[Declaration]] = defaultdict(WeakSet)
"""The declarations of each name, so that declaring a task does not scan all the others."""


class Task(Generic[P, R]):
    """A function that can run as a job. Calling it still runs it at once."""

    key: str | None = None
    debounce: Debounce | None = None
    session: Any = None
    _declared: "Task[P, R] | None" = None
    """The task of which ``using`` made this variant."""
    is_stand_in = False
    """Whether this is only the name of a task that another process defines."""

    def __init__(self, function: Callable[P, R], name: str, options: Mapping[str, Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.name = validation.name(name, "A task's name")
        self.is_async = inspect.iscoroutinefunction(function)
        checked = check_options(options, TaskOptions.__optional_keys__)
        self.origin = Declaration(function, checked)
        self.home = home_of_task(function, self.name) if checked.get("executor") else None
        """The module that a child process imports to run it. Only a task with ``executor="process"`` has one."""
        self._job_options = _pick(checked, JobOptions.__optional_keys__)
        self.retry_on: tuple[type[BaseException], ...] | None = checked.get("retry_on")
        self.on_failure = check_follow_up(checked.get("on_failure"))
        if self.on_failure:
            self._job_options["on_failure"] = self.on_failure.name
        self.overrides: dict[str, Any] = {}
        """The job options that ``using`` set."""
        self._schedule_options = _pick(checked, ScheduleOptions.__optional_keys__)
        self.partition: Partition | None = checked.get("partition")
        if not isinstance(self.partition, Partition | None):
            raise ConfigurationError(f'partition must be like Partition("customer_id"), not {brief(self.partition)}.')
        of_each = self.partition.limits if self.partition else None
        self.limits = Limits(**_pick(checked, LimitOptions.__optional_keys__), partition=of_each)
        self.template = JobTemplate.build(self.name, self._job_options)
        timing = timing_options(checked)
        is_scheduled = any(value is not None for value in self._schedule_options.values())
        self.schedule = ScheduleConfig(task_name=self.name, **timing) if is_scheduled else None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._declared:
            raise ConfigurationError(
                f"Calling {self.name!r} would run it at once and ignore the options of using(). "
                "Write .using(...).enqueue(...)."
            )
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"

    def using(self, **options: Unpack[CallOptions]) -> Self:
        """Return this task with options for one call: ``await my_task.using(delay=60).enqueue(...)``."""
        checked = check_options(options, CallOptions.__optional_keys__)
        if "delay" in checked or "run_at" in checked:
            checked = {"delay": None, "run_at": None} | checked
        if checked.get("metadata") and self.template.metadata:
            checked["metadata"] = merge_metadata(self.template.metadata, checked["metadata"])
        variant = object.__new__(type(self))
        vars(variant).update(vars(self), _declared=self._declared or self)
        variant.key = checked.pop("key", self.key)
        variant.session = checked.pop("session", self.session)
        if checked:
            variant.overrides = self.overrides | _pick(checked, JobOptions.__optional_keys__)
            variant._job_options = self._job_options | checked
            variant.template = JobTemplate.build(self.name, variant._job_options)
        if checked or self.debounce:
            variant.debounce = Debounce.build(variant._job_options, variant.key)
        return variant

    def with_template(self, template: JobTemplate) -> Self:
        variant = self.using()
        variant.template = template
        return variant

    @overload
    async def enqueue(self: "Task[P, Awaitable[T]]", /, *args: P.args, **kwargs: P.kwargs) -> "TaskResult[T]": ...
    @overload
    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> "TaskResult[R]": ...
    async def enqueue(self, /, *args: Any, **kwargs: Any) -> "TaskResult[Any]":
        """Store a job through the service of the running app or job."""
        return await running_service().enqueue(self, *args, **kwargs)

    @overload
    async def call(self: "Task[P, Awaitable[T]]", /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def call(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    async def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """In a task, run a child job and return its result. Raise ``ChildFailed`` if it does not complete."""
        return (await current_workflow().call(self, [self.signature.encode(args, kwargs)], return_exceptions=False))[0]

    @map_types.checked
    async def map(self, calls: Iterable[Sequence[Any]], *, return_exceptions: bool = False) -> list[Any]:
        """In a task, run a child job for each tuple of arguments. When all have ended, return the results in order."""
        payloads = self.signature.encode_many(calls)
        return await current_workflow().call(self, payloads, return_exceptions=return_exceptions)

    @cached_property
    def signature(self) -> Signature:
        # Variants share it. They may be made before the annotations can be resolved.
        return self._declared.signature if self._declared else Signature(self.function, self.name, where_it_belongs)

    @cached_property
    def selector(self) -> Selector | None:
        if self._declared:
            return self._declared.selector
        return Selector.of(self.partition, self.name, self.signature) if self.partition else None

    @cached_property
    def options_text(self) -> str:
        """What is stored of the task's own options, for schedules, for health and for producers that lack the task."""
        if self._declared:
            return self._declared.options_text
        limits = {"partition": self.selector, "max_concurrent": self.limits.max_concurrent}
        return options_text(self._job_options | {name: each for name, each in limits.items() if each})

    def partition_key(self, payload: str) -> str | None:
        """Return the partition of a job with these arguments, if the task has partitions."""
        if (selector := self.selector) is None:
            return None
        try:
            return selector.key_of(*self.signature.decode(payload))
        except LookupError:
            if self.is_stand_in:  # A worker has the annotations, and will find it.
                return None
            raise PayloadError(f"The arguments of {self.name!r} lack {selector.path!r}, their partition.") from None

    def partition_keys(self, payloads: Sequence[str]) -> list[str | None]:
        """Return the partition of each job of a batch, or nothing if the task has no partitions."""
        keys: list[str | None] = []
        try:
            keys.extend(map(self.partition_key, payloads if self.selector else ()))
        except PayloadError as error:
            if len(payloads) == 1:
                raise
            raise PayloadError(f"Call {len(keys)}, counting from 0: {error}") from None
        return keys

    @cached_property
    def declaration(self) -> ScheduleDefinition | None:
        """The schedule that the decorator declares."""
        return self._define(self.name, self.schedule, self._schedule_options) if self.schedule else None

    def check(self) -> None:
        """Raise if the signature, the arguments of the declared schedule, or the follow-up cannot work."""
        _ = self.signature, self.selector, self.declaration
        if self.on_failure:
            check_takes_same_arguments(self, self.on_failure)

    def define_schedule(self, name: str, options: Mapping[str, Any]) -> ScheduleDefinition:
        return self._define(name, ScheduleConfig(task_name=self.name, **timing_options(options)), options)

    def _define(self, name: str, config: ScheduleConfig, options: Mapping[str, Any]) -> ScheduleDefinition:
        definition = define_schedule(self.template, self.signature, name, config, options)
        self.partition_key(definition.payload)
        return definition


class _Decorator:
    def __init__(self, name: str | None, options: Mapping[str, Any]) -> None:
        self._name = name
        self._options = options

    def __call__(self, function: Callable[P, T]) -> Task[P, T]:
        if isinstance(function, Task) and not function._declared:
            function = function.function
        if isinstance(function, staticmethod):
            function = function.__func__
        check_function(function)
        made = Task(function, default_name(function) if self._name is None else self._name, self._options)
        # Annotations may name classes that the module defines further down. Opening a service checks again.
        with suppress(UnresolvedAnnotationError):
            made.check()
        for earlier in list(_declared_as[made.name]):
            if earlier in imported_tasks and made.origin.replaces(earlier, made.name):
                del imported_tasks[earlier]
        _declared_as[made.name].add(made.origin)
        imported_tasks[made.origin] = made
        return made


@overload
def task(function: Callable[P, T], /, **options: Unpack[TaskOptions]) -> Task[P, T]: ...
@overload
def task(name: str | None = None, **options: Unpack[TaskOptions]) -> _Decorator: ...
def task(name: Any = None, **options: Any) -> Any:
    """Make a function a task, as ``@task`` or ``@task("name", ...)``. The name defaults to the function's."""
    is_bare = callable(name) or isinstance(name, classmethod)
    return _Decorator(None, options)(name) if is_bare else _Decorator(name, options)


def check_follow_up(given: object, option: str = "on_failure") -> Task[..., Any] | None:
    """Return what was given as ``on_failure`` or ``undo``, if it is a task as it was declared."""
    if given is not None and not isinstance(given, Task):
        raise ConfigurationError(f"{option} must be a function that has @task, not a {type(given).__name__}.")
    if given and given._declared:
        raise ConfigurationError(f"{option} takes {given.name!r} without using(). Put the options in its @task.")
    return given


def check_function(function: Callable[..., Any], decorator: str = "task") -> None:
    original = innermost(function)
    is_plain = inspect.isfunction(original) or inspect.ismethod(original)
    if not is_plain or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        kind = brief(function) if is_plain or isinstance(function, type) else f"a {type(function).__name__}"
        raise ConfigurationError(f"@{decorator} needs a function that does not yield, not {kind}.")
    owner = original.__qualname__.rpartition(".")[0]
    if not owner or owner.endswith("<locals>"):
        return
    first = next(iter(inspect.signature(function if callable(function) else original).parameters), None)
    if first in ("self", "cls"):
        raise ConfigurationError(
            f"@{decorator} cannot go on the method {original.__qualname__}, "
            f"since a worker has no `{first}` to call it on. "
            f"Use a function or a static method, or bind it first: {decorator}(my_object.{original.__name__})."
        )


def default_name(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", None) or innermost(function).__name__)


def _pick(options: Mapping[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}
