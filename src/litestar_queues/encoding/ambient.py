"""Which classes read the clock, the process's id or a context variable while an object of theirs is made.

A trial trip cannot show that: ``date.today()`` gives the same twice, and another day in the worker. So their code is
read, along with the functions and classes that it names.
"""

import dis
import inspect
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from litestar_queues.encoding.plain import is_model

_HOOKS = ("__post_init__", "__attrs_post_init__", "model_post_init")
_CLOCKS = frozenset({"today", "now", "utcnow"})
_SOURCES = (time.time, time.time_ns, time.localtime, time.gmtime, time.strftime, os.getpid, socket.gethostname)


def _is_ambient(kind: Any, cached: str | None = None) -> bool:
    """Answer for the making of an object, or for working out its ``cached`` property of that name."""
    code = _code_that_caches(kind, cached) if cached else _code_that_makes(kind)
    reached, seen = [(each, kind) for each in code], set()
    for each, owner in reached:
        each = each.fget if isinstance(each, property) else each
        each = each.__func__ if isinstance(each, MethodType | classmethod | staticmethod) else each
        if _is_source(each):
            return True
        if not isinstance(each, FunctionType | type) or id(each) in seen or _is_standard(each):
            continue
        seen.add(id(each))
        if isinstance(each, type):
            reached += [(code, each) for code in (vars(each).get("__init__"), *_code_that_makes(each))]
            continue
        variables, members = _names_in(each.__code__)
        if members & _CLOCKS:
            return True
        reached += [(used, owner) for used in _used_by(each, owner, variables, members)]
    return False


is_ambient: Callable[..., bool] = lru_cache(maxsize=1024)(_is_ambient)


def _code_that_makes(kind: Any) -> list[Any]:
    found = [vars(base).get(name) for base in kind.__mro__ for name in _HOOKS]
    if is_model(kind):
        declared = kind.__pydantic_decorators__
        marks = [mark for field in kind.model_fields.values() for mark in field.metadata]
        validators = [*declared.model_validators.values(), *declared.field_validators.values(), *marks]
        found += [getattr(each, "func", None) for each in validators]
        found += [each.default_factory for each in kind.__private_attributes__.values()]
    return found


def _code_that_caches(kind: type, name: str) -> list[Any]:
    # attrs turns the property into a slot, and gives its function to `__getattr__` in a default.
    defaults = getattr(getattr(kind, "__getattr__", None), "__defaults__", None) or ()
    of_attrs = [each.get(name) for each in defaults if isinstance(each, dict)]
    return [getattr(inspect.getattr_static(kind, name), "func", None), *of_attrs]


def _is_source(value: Any) -> bool:
    if isinstance(value, BuiltinFunctionType):
        return value in _SOURCES or value.__name__ in _CLOCKS or isinstance(value.__self__, ContextVar)
    return isinstance(value, ContextVar)


def _used_by(function: FunctionType, owner: type, variables: set[str], members: set[str]) -> Iterator[Any]:
    """Yield the variables that a function names, and all members with those names that they or its class have."""
    used = [function.__globals__[name] for name in variables & function.__globals__.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            used.append(cell.cell_contents)
    yield from used
    for each in (owner, *used):
        yield from (inspect.getattr_static(each, name, None) for name in members)


def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the names of the global variables that code reads, and those of members."""
    named = [each for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    variables = {each.argval for each in named if each.opname == "LOAD_GLOBAL"}
    members = {each.argval for each in named if each.opname != "LOAD_GLOBAL"}
    for inner in map(_names_in, filter(inspect.iscode, code.co_consts)):
        variables, members = variables | inner[0], members | inner[1]
    return variables, members


def _is_standard(code: FunctionType | type) -> bool:
    """A logger reads the clock too, but the object keeps nothing of that."""
    return (code.__module__ or "").partition(".")[0] in sys.stdlib_module_names
