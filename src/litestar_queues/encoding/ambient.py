"""Which classes read something that differs in the worker, such as the clock, while an object of theirs is made.

A trial trip cannot show that: ``date.today()`` gives the same twice, and another day in the worker. So their code is
read, along with the functions and classes that it names.
"""

import dis
import inspect
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from traceback import walk_tb
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, get_args

from litestar_queues.encoding.plain import is_model

_HOOKS = ("__post_init__", "__attrs_post_init__", "model_post_init")
_CLOCKS = frozenset({"today", "now", "utcnow"})
_UNSTEADY = frozenset({"hash", "set", "frozenset", "random", "secrets", "environ", "getenv"})
_SOURCES = (time.time, time.time_ns, time.localtime, time.gmtime, time.strftime, os.getpid, socket.gethostname)


def _is_ambient(kind: Any, cached: str | None = None) -> bool:
    """Answer for the making of an object, or for working out its ``cached`` property of that name."""
    if not (cached or is_model(kind)) and _wants_future(kind):  # Only a model can be made without its checks.
        return True
    return any(
        _is_source(each) or (isinstance(each, FunctionType) and _names_in(each.__code__)[1] & _CLOCKS)
        for each in _reached(kind, _code_that_caches(kind, cached) if cached else _code_that_makes(kind))
    )


is_ambient: Callable[..., bool] = lru_cache(maxsize=1024)(_is_ambient)


def _is_unsteady(kind: Any) -> bool:
    """Whether making an object again may change or refuse its fields. The order of a set differs between processes."""
    names = (_names_in(each.__code__) for each in _reached(kind, _code_that_makes(kind)) if inspect.isfunction(each))
    is_named = any((variables | members) & _UNSTEADY for variables, members in names)
    return is_named or is_ambient(kind) or _wants_future(kind)


is_unsteady: Callable[[Any], bool] = lru_cache(maxsize=1024)(_is_unsteady)


def make_again(kind: type, make: Callable[..., Any], fields: Mapping[str, Any]) -> Any:
    """Make an object that was valid once, even if its checks now object, as to a time that has since passed.

    An ambient object holds only its fields, which the caller then assigns. A Struct cannot be made without its hook, so
    the object is taken from the code that raised.
    """
    try:
        return make(**fields)
    except Exception as error:
        for frame, _ in walk_tb(error.__traceback__) if is_ambient(kind) else ():
            if type(made := frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))) is kind:
                return made
        raise


def _wants_future(kind: Any) -> bool:
    return any(_is_in_future(each.annotation) for each in _pydantic_fields(kind))


def _pydantic_fields(kind: Any) -> Iterable[Any]:
    """Those of a model, or of one of pydantic's dataclasses."""
    return dict(kind.model_fields if is_model(kind) else getattr(kind, "__pydantic_fields__", {})).values()


def _is_in_future(annotation: Any) -> bool:
    is_future = getattr(annotation, "__name__", None) in ("FutureDate", "FutureDatetime")
    return is_future or any(map(_is_in_future, get_args(annotation)))


def _reached(kind: type, code: list[Any]) -> Iterator[Any]:
    """Yield some code and all that it names, but for the standard library's functions and classes."""
    reached, seen = [(each, kind) for each in code], set()
    for each, owner in reached:
        each = each.fget if isinstance(each, property) else each
        each = each.__func__ if isinstance(each, MethodType | classmethod | staticmethod) else each
        if not isinstance(each, FunctionType | type):
            yield each
        elif id(each) not in seen and not _is_standard(each):
            seen.add(id(each))
            yield each
            if isinstance(each, type):
                reached += [(code, each) for code in (vars(each).get("__init__"), *_code_that_makes(each))]
            else:
                reached += [(used, owner) for used in _used_by(each, owner, *_names_in(each.__code__))]


def _code_that_makes(kind: Any) -> list[Any]:
    found = [vars(base).get(name) for base in kind.__mro__ for name in _HOOKS]
    for field in getattr(kind, "__attrs_attrs__", ()):
        found += [field.validator, field.converter]
    if declared := getattr(kind, "__pydantic_decorators__", None):
        marks = [mark for field in _pydantic_fields(kind) for mark in field.metadata]
        validators = [*declared.model_validators.values(), *declared.field_validators.values(), *marks]
        found += [getattr(each, "func", None) for each in validators]
        found += [each.default_factory for each in getattr(kind, "__private_attributes__", {}).values()]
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
    variables |= {"set" for each in dis.get_instructions(code) if each.opname == "BUILD_SET"}
    members = {each.argval for each in named if each.opname != "LOAD_GLOBAL"}
    for inner in map(_names_in, filter(inspect.iscode, code.co_consts)):
        variables, members = variables | inner[0], members | inner[1]
    return variables, members


def _is_standard(code: FunctionType | type) -> bool:
    """A logger reads the clock too, but the object keeps nothing of that."""
    return (code.__module__ or "").partition(".")[0] in sys.stdlib_module_names
