"""A child's log records go to its worker's handlers, at its worker's levels."""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from litestar_queues.formatting import storable

_LONGEST_TEXT = 1_000_000


def levels() -> dict[str, int]:
    """Return the level of each logger that has one."""
    return {each.name: each.level for each in _loggers() if each.level}


def handle(attributes: dict[str, Any]) -> None:
    record = logging.makeLogRecord(attributes)
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        try:
            logger.handle(record)
        except Exception:  # One of the app's filters broke. That must not cost the child its connection.
            logging.Handler().handleError(record)


class Forwarder(logging.Handler):
    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._send = send

    @property
    def is_in_place(self) -> bool:
        """Whether no import has set up logging anew, as making an app does."""
        return self in logging.root.handlers

    def take_over(self, levels: dict[str, int]) -> None:
        """Replace the handlers that imports have set up. The worker has them too, and would log each record again."""
        for each in _loggers():
            each.handlers, each.propagate, each.disabled, each.level = [], True, False, logging.NOTSET
        logging.root.addHandler(self)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # structlog's message is a dict, which the worker's formatter renders.
            message = record.msg if isinstance(record.msg, dict) and not record.args else record.getMessage()
            attributes = vars(record) | {"msg": message, "args": None, "exc_info": None}
            if record.exc_info and record.exc_info[1] and not record.exc_text:
                attributes["exc_text"] = "".join(traceback.format_exception(record.exc_info[1])).rstrip("\n")
            self._send({name: _plain(value) for name, value in attributes.items()})
        except Exception:
            self.handleError(record)


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def _plain(value: object) -> object:
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=str))
    return storable(str(value), _LONGEST_TEXT)
