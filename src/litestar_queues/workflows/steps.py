"""The ``@step`` decorator and the ``Step`` that it makes."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, update_wrapper
from typing import Any, Generic, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from litestar_queues import validation
from litestar_queues.encoding.signature import Signature, UnresolvedAnnotationError
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief, suggestion
from litestar_queues.jobs.options import Limits, RunOptions, check_options
from litestar_queues.tasks.context import active_job, workflow_of
from litestar_queues.tasks.definition import Task, check_follow_up, check_function, default_name
from litestar_queues.tasks.follow_ups import check_takes_same_arguments
from litestar_queues.times import Duration

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


class StepOptions(TypedDict, total=False):
    """Everything that ``@step`` takes."""

    retries: int
    retry_on: type[BaseException] | Sequence[type[BaseException]] | None
    retry_backoff: Duration
    retry_max_delay: Duration
    timeout: Duration | None
    undo: Task[..., Any] | None


class Step(Generic[P, R]):
    """A function whose result a job stores, so that it does not run again. Outside a job it is a plain call."""

    limits = Limits()

    def __init__(self, function: Callable[P, Any], name: str | None, options: Mapping[str, Any]) -> None:
        if isinstance(function, Task):
            raise ConfigurationError(f"{function.name!r} cannot be both a task and a step. Await its .call(...).")
        check_function(function, "step")
        update_wrapper(self, function, updated=())
        self.function = function
        self.name = validation.name(default_name(function) if name is None else name, "A step's name")
        self.is_async = inspect.iscoroutinefunction(function)
        allowed = StepOptions.__optional_keys__
        for option in options.keys() - allowed:
            hint = suggestion(option, allowed) or f" Its options are {', '.join(sorted(allowed))}."
            raise ConfigurationError(f"A step has no option {brief(option)}.{hint}")
        checked = check_options(options, allowed)
        self.undo = check_follow_up(checked.pop("undo", None), "undo")
        self.retry_on: tuple[type[BaseException], ...] | None = checked.pop("retry_on", None)
        self.options = RunOptions(**checked)
        # Annotations may name classes that the module defines further down. The first call checks again.
        with suppress(UnresolvedAnnotationError):
            _ = self.signature

    def __repr__(self) -> str:
        return f"<Step {self.name!r}>"

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if job := active_job.get(None):
            result = await workflow_of(job).step(self, args, kwargs)
        elif inspect.isawaitable(result := self.function(*args, **kwargs)):
            result = await result
        return result  # type: ignore[no-any-return]

    def using(self, *, name: str) -> Self:
        """Return this step under another name, which is how a replay knows it."""
        variant = copy(self)
        variant.name = validation.name(name, "A step's name")
        return variant

    @cached_property
    def signature(self) -> Signature:
        self.signature = signature = Signature(self.function, self.name, lambda keyword: "")
        try:
            if self.undo:
                check_takes_same_arguments(self, self.undo, "undo")
        except ConfigurationError:
            del self.signature
            raise
        return signature


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Step[P, T]: ...


@overload
def step(function: Callable[P, Awaitable[T]], /, **options: Unpack[StepOptions]) -> Step[P, T]: ...
@overload
def step(function: Callable[P, T], /, **options: Unpack[StepOptions]) -> Step[P, T]: ...
@overload
def step(name: str | None = None, **options: Unpack[StepOptions]) -> _Decorator: ...
def step(name: Any = None, **options: Any) -> Any:
    """Make a function a step, as ``@step`` or ``@step("name", ...)``. The name defaults to the function's."""
    return Step(name, None, options) if callable(name) else lambda function: Step(function, name, options)
