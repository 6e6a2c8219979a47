"""Database URLs as people paste them. No error here repeats a URL, since it may hold a password."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from litestar_queues import values
from litestar_queues.errors import ConfigurationError
from litestar_queues.store.sources import Source

_EXPECTED = "Expected 'memory', sqlite:///path/to/file.db or postgresql://user:password@host:5432/database."
_PASSED_ON = {
    *("host", "port", "user", "password", "dbname", "passfile", "application_name", "options", "search_path"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword", "sslnegotiation", "target_session_attrs"),
}
# We find out about poolers ourselves, and have our own pools and time limits.
_NOT_NEEDED = {
    *("pgbouncer", "statement_cache_size", "prepared_statement_cache_size", "supa"),
    *("connect_timeout", "connection_limit", "pool_timeout"),
}
_RENAMED = {"ssl": "sslmode", "unix_sock": "host", "schema": "search_path"}
_CREDENTIALS = re.compile(r"://[^:/]*(:[^@]*)?@")
_FREE_TEXT = re.compile(r"[?&](user|password|sslpassword|application_name|options|host)=[^&]*", re.IGNORECASE)
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")


class PostgresUrl(Source):
    def __init__(self, label: str, dsn: str) -> None:
        self.label = label
        self.dsn = dsn
        self.hosts = [self._connect]

    async def _connect(self) -> Any:
        import asyncpg

        return await asyncpg.connect(self.dsn, statement_cache_size=500, timeout=None)


def parse_url(text: str) -> PostgresUrl | Path | None:
    """Return a PostgreSQL database, a SQLite file, or ``None`` for SQLite in memory."""
    text = text.strip().strip("'\"")
    if values.printable(unquote(text)) != unquote(text):
        raise ConfigurationError("queue_backend: the URL holds a line break or another control character. Remove it.")
    if text.lower() in ("memory", ":memory:"):
        return None
    if "://" not in text and text.lower().endswith((".db", ".sqlite", ".sqlite3")):
        return Path(text)
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        given = repr(text) if text.isalnum() else "the text given"
        raise ConfigurationError(f"queue_backend: {given} is not a database URL. {_EXPECTED}") from None
    kind = url.get_backend_name().lower()
    if kind in ("postgres", "postgresql"):
        # What follows a password's own '@' would be read, and shown, as the host.
        is_split_wrongly = re.match(r"[0-9]+/[^/]*\?\w+=", url.password or "")
        if is_split_wrongly or "@" in _FREE_TEXT.sub("", _CREDENTIALS.sub("", text, count=1)):
            raise ConfigurationError("queue_backend: the URL holds a second '@'. In a password, write it as %40.")
        # SQLAlchemy 2.0 leaves a database's name quoted, and 2.1 does not.
        written = _CREDENTIALS.sub("", text, count=1).partition("?")[0].rpartition("/")[2]
        return _postgres(url.set(database=unquote(written)) if url.database else url)
    if kind not in ("sqlite", "sqlite3"):
        raise ConfigurationError(f"queue_backend: {kind!r} databases are not supported. {_EXPECTED}")
    if url.host:
        raise ConfigurationError(f"queue_backend: a SQLite URL needs three slashes, as in sqlite:///{url.host}.")
    file = (url.database or "").removeprefix("file:")
    return None if file in ("", ":memory:") or url.query.get("mode") == "memory" else Path(file)


def describe(url: URL) -> str:
    place = unquote(url.host or "") or url.query.get("host") or "the default host"
    return values.printable(f"PostgreSQL at {place}{f':{url.port}' if url.port else ''}/{url.database or ''}")


def _postgres(url: URL) -> PostgresUrl:
    parts = {"host": url.host and unquote(url.host), "port": url.port, "user": url.username, "password": url.password}
    settings = {name: str(value) for name, value in parts.items() if value not in (None, "")}
    for given, (*_, value) in url.normalized_query.items():
        name = _RENAMED.get(given.lower(), given.lower())
        if name == "channel_binding" and value.lower() == "require":
            raise ConfigurationError(
                "queue_backend: the driver cannot honour channel_binding=require. Remove it from the URL; "
                "sslmode=verify-full with sslrootcert= guards against the same attack."
            )
        if name == "sslmode":
            value = {"true": "require", "1": "require", "false": "disable", "0": "disable"}.get(value.lower(), value)
            value = values.choice(value, "queue_backend: sslmode", _SSL_MODES)
        if name in _PASSED_ON:
            settings[name] = value
        elif name not in _NOT_NEEDED and name != "channel_binding":
            hint = values.suggestion(name, _PASSED_ON) or " Remove it."
            raise ConfigurationError(f"queue_backend: the URL's parameter {values.brief(given)} is unknown.{hint}")
    for port in settings["port"].split(",") if "port" in settings else ():
        if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65_536):
            raise ConfigurationError("queue_backend: the port must be a number from 1 to 65535.")
    if ":" in settings.get("host", "") and settings["host"][0] not in "/[" and url.host:
        settings["host"] = f"[{settings['host']}]"
    return PostgresUrl(describe(url), f"postgresql:///{quote(url.database or '', safe='')}?{urlencode(settings)}")
