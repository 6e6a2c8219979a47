"""Hiding secrets in what is shown to people."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from litestar_queues.errors import ConfigurationError

MASK = "***"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_SECRET = re.compile(
    r"passw|passphrase|passcode|pwd|secret(?!ar)|token(?!i[sz])|credential|authori[sz]ation|cookie|dsn"
    r"|(api|access|private|signing|ssh|encryption|license|master|session) ?key|session ?id|(card|cc) ?(num|no\b)"
    r"|credit ?card|(security|recovery|backup|verification|mfa) ?code|connection ?string"
    r"|\b(o?auth|pass|jwt|[th]?otp|cvv|cvc|pin|ssn|bearer|csrf|signature)s?\b"
)
_AMOUNT_OF_TOKENS = re.compile(r"\btokens\b|\btoken (count|limit|usage|budget)\b")
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)(?![0-9]{1,5}[/?#])[^\s]{1,1024}(?=@)")
# As in token=x, 'token': 'x' and Authorization: Bearer x.
_NAME = re.compile(r"""(?<![\w-])([\w-]{1,64})(?:=|['"]: ?(?=b?['"])|: (?=Bearer |Basic ))""")
_VALUE = re.compile(r"""b?(['"])(?:\\.|[^\\]){0,4096}?\1|(?:Bearer |Basic )?[^\s&;#]+""")
_HEADER = re.compile(r"([\w-]{1,64}): .+")
_LONGEST_NAME = 200
_added: set[str] = set()


def add_secret_names(names: Iterable[str]) -> tuple[str, ...]:
    """Mask these names too, in the whole process: a record can be shown far from the service that read it."""
    listed = tuple(names) if isinstance(names, list | tuple | set | frozenset) else (names,)
    if not all(isinstance(each, str) and _words(each) for each in listed):
        raise ConfigurationError("secret_names must list names, such as ['iban', 'date_of_birth'].")
    _added.update(f" {_words(str(each))} " for each in listed)
    _is_secret_name.cache_clear()
    return tuple(map(str, listed))


def masked(value: Any, *, keep_links: bool = False) -> Any:
    """Return plain data with secrets hidden: values under secret-looking names, and the passwords in URLs.

    ``keep_links`` leaves a URL's query alone, so that a signed link still works.
    """
    if isinstance(value, dict):
        is_pair = any(_is_secret(value.get(each), value.get("value")) for each in ("name", "key"))
        return {
            name: MASK
            if _is_secret(name, each) or (is_pair and name == "value")
            else masked(each, keep_links=keep_links)
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        is_pair = len(value) == 2 and _is_header(value[0], value[1])
        return [value[0], MASK] if is_pair else [masked(each, keep_links=keep_links) for each in value]
    return _masked_text(value, keep_links) if isinstance(value, str) else value


def _masked_text(text: str, keep_links: bool) -> str:
    header = _HEADER.fullmatch(text)
    if header and ("-" in header[1] or header[1].lower() in ("authorization", "cookie")) and _is_secret(header[1]):
        return f"{header[1]}: {MASK}"
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    return _masked_by_name(text) if ("=" in text or ":" in text) and not keep_links else text


def _masked_by_name(text: str) -> str:
    shown, end = [], 0
    for name in _NAME.finditer(text):
        if name.start() >= end and _is_secret(name[1]) and (value := _VALUE.match(text, name.end())):
            shown.append(text[end : name.end()])
            end = value.end()
    return MASK.join([*shown, text[end:]])


def _is_header(name: Any, value: Any) -> bool:
    if not isinstance(name, str) or not re.fullmatch(r"[\w+/=-]{1,200}", name):
        return False
    with suppress(ValueError):  # ASGI's headers are bytes, which are stored as base64.
        if _is_secret(base64.b64decode(name, validate=True).decode("ascii")):
            return True
    return _is_secret(name, value)


def _is_secret(name: Any, value: Any = None) -> bool:
    return isinstance(name, str) and _is_secret_name(name[:_LONGEST_NAME], isinstance(value, int | float))


@lru_cache(maxsize=1024)
def _is_secret_name(name: str, is_of_number: bool) -> bool:
    words = _words(name)
    if any(each in f" {words} " for each in _added):
        return True
    return bool(_SECRET.search(_AMOUNT_OF_TOKENS.sub("", words) if is_of_number else words))


def _words(name: str) -> str:
    """Return ``X-Api-Key``, ``apiKey`` and ``api_key`` alike, as lower-case words."""
    return " ".join(_WORD.findall(name)).lower()
