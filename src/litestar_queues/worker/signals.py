"""Stop signals, which must reach the worker whatever its tasks do: install handlers, or fork."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, Self

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_CHECK_INTERVAL = 0.2
_forking = threading.local()


class StopSignals:
    """Calls ``on_signal`` ahead of the handlers that the process has, and undoes what tasks install in their place.

    ``on_signal`` runs at once, even inside a task that blocks the loop, so it must do as little as a handler may.
    A signal that nothing handles keeps its default effect. With ``holds=False``, later handlers are left in place.
    """

    def __init__(self, on_signal: Callable[[signal.Signals], object], *, holds: bool = True) -> None:
        self._holds = holds
        self._on_signal = on_signal
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._earlier = {each: handler for each in STOP_SIGNALS if callable(handler := signal.getsignal(each))}
        for each in self._earlier:
            signal.signal(each, self._handle)
        self._check()
        return self

    def __exit__(self, *error: object) -> None:
        self._timer.cancel()
        for each, handler in self._earlier.items():
            if signal.getsignal(each) == self._handle:
                signal.signal(each, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        received = signal.Signals(number)
        self._timer.cancel()
        self._on_signal(received)
        self._earlier[received](number, frame)

    def _check(self) -> None:
        for each in self._earlier if self._holds else ():
            if signal.getsignal(each) != self._handle:
                logger.warning("A handler of %s was installed while jobs ran, and is undone.", each.name)
                signal.signal(each, self._handle)
        self._timer = asyncio.get_running_loop().call_later(_CHECK_INTERVAL, self._check)


@cache
def reset_in_forked_children() -> None:
    """Give a task's forked children the default handling.

    With ours they would outlive ``terminate()``, and pass it on to the worker through the loop's wake-up socket.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_hold_signals, after_in_parent=_let_signals_in, after_in_child=_reset_signals)


def _hold_signals() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _let_signals_in() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _let_signals_in()
