"""What a child must import to run a task, and the refusal of a task whose needs cannot be imported."""

import inspect
import sys
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from litestar import Litestar
from litestar.di import Provide

from litestar_queues.encoding.signature import signature_namespace
from litestar_queues.errors import ConfigurationError
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.homes import SCRIPT_NAMES, Home, Reference
from litestar_queues.worker.execution.dependencies import function_of, providers_of
from litestar_queues.worker.execution.processes.messages import ProviderRecipe, Recipe


def recipe_for(task: Task[..., Any], app: Litestar | None, variables: Collection[ContextVar[Any]]) -> Recipe:
    assert task.home is not None
    subject = f"Task {task.name!r} ({task.origin}) has executor='process'"
    if sys.platform == "win32":
        raise ConfigurationError(f"{subject}, which needs Unix process groups and so does not run on Windows.")
    return Recipe(
        task.home,
        _providers(task.signature.dependencies, providers_of(app), f"{subject} and needs") if app else {},
        [_names_of(each, subject) for each in variables],
        {name: found for name, value in signature_namespace.items() if (found := Reference.to(value))},
    )


def _providers(names: Iterable[str], provided: Mapping[str, Provide], subject: str) -> dict[str, ProviderRecipe]:
    """Return the providers of these names, and theirs in turn. The injector has already refused any circle."""
    found: dict[str, ProviderRecipe] = {}
    for name in names:
        if name == "state":
            raise ConfigurationError(
                f"{subject} 'state', but the app's state stays in the worker's process. "
                "Make what the task needs inside it, or pass it as an argument."
            )
        if name == "queue_service" or name not in provided:
            continue
        function = function_of(provider := provided[name])
        found |= _providers(inspect.signature(function).parameters, provided, f"{subject} {name!r}, which needs")
        if not (reference := Reference.to(function)):
            raise ConfigurationError(
                f"{subject} {name!r}, whose provider a child process cannot import. "
                "Provide it with a function or a class at the top level of a module, or make it inside the task."
            )
        is_sync = provider.sync_to_thread or provider.has_sync_callable
        is_generator = provider.has_sync_generator_dependency or provider.has_async_generator_dependency
        sync_to_thread = provider.sync_to_thread if is_sync and not is_generator else None
        found[name] = ProviderRecipe(reference, provider.use_cache, sync_to_thread)
    return found


def _names_of(variable: ContextVar[Any], subject: str) -> list[Reference]:
    """A variable does not know its module, so look for it. A script is the last resort."""
    found = [
        Reference(home, name)
        for module_name, module in list(sys.modules.items())
        if inspect.ismodule(module)
        for name, value in list(vars(module).items())
        if value is variable and (home := Home.of(module_name)) and not home.is_unguarded_script
    ]
    if not found:
        raise ConfigurationError(
            f"{subject}, but a child process cannot import the propagated context variable {variable.name!r}. "
            "Define it at the top level of a module."
        )
    return sorted(found, key=lambda each: each.home.name in SCRIPT_NAMES)
