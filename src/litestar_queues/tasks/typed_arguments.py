"""A task's arguments as people type them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from litestar_queues.encoding.codec import MAX_NESTING, Codec
from litestar_queues.errors import PayloadError
from litestar_queues.tasks.definition import Task

_KEYWORD = re.compile(r"([^\W\d]\w*)=(.*)", re.DOTALL)
_TEXT = Codec.of(str, "An argument")


def call_of(task: Task[..., Any], words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Read ``VALUE`` and ``NAME=VALUE`` words. A value is JSON where the parameter takes that, and otherwise text."""
    args, kwargs = _split(words)
    positional, keyword = task.signature.codecs(len(args), *kwargs)
    return list(map(_value, positional, args)), {name: _value(keyword[name], text) for name, text in kwargs.items()}


def with_changes(task: Task[..., Any], payload: str, words: Sequence[str]) -> str:
    """Return a stored call in which ``NAME=VALUE`` words take the place of those arguments. The others stay."""
    args, kwargs = task.signature.decode_whole(payload)
    given, changes = _split(words)
    if given:
        raise PayloadError("Name each argument that changes, as in customer_id=42.")
    by_name = task.signature.by_name(range(len(args)), kwargs)
    places = {name: place for name, place in by_name.items() if name not in kwargs and isinstance(place, int)}
    positional, keyword = task.signature.codecs(len(args), *(kwargs.keys() | (changes.keys() - places.keys())))
    for name, text in changes.items():
        if name in places:
            args[places[name]] = _value(positional[places[name]], text)
        else:
            kwargs = kwargs | {name: _value(keyword[name], text)}
    return task.signature.encode(args, kwargs)


def _split(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    keywords = [(found[1], found[2]) for word in words if (found := _KEYWORD.fullmatch(word))]
    args, kwargs = [word for word in words if not _KEYWORD.fullmatch(word)], dict(keywords)
    if len(kwargs) < len(keywords):
        raise PayloadError("An argument is given twice. Give each name once.")
    return args, kwargs


def _value(codec: Codec, text: str) -> Any:
    if codec.exact_types == frozenset({str}):
        return text
    quoted, word = _TEXT.encode(text), text.strip().lower()
    try:
        if word.startswith(("{", "[")):
            return codec.decode_whole(text)
        with suppress(PayloadError):
            return codec.decode(word if word in ("true", "false") else text)
        return codec.decode(quoted)
    except RecursionError:
        raise PayloadError(f"An argument is nested more than {MAX_NESTING} levels deep. Flatten it.") from None
