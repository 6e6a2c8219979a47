"""The parent of ``worker --processes``: it starts children, replaces those that die, and stops them together."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from ctypes import c_bool
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import TypeAlias

from litestar_queues.worker.signals import STOP_SIGNALS

logger = logging.getLogger(__name__)

Work: TypeAlias = Callable[[Callable[[], None]], None]
"""What a child runs. It calls its argument once its start-up has succeeded."""

_TICK = 0.05
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 10.0
# Beyond the shutdown grace, for the app's own shutdown hooks.
_TIME_TO_EXIT = 10.0
# A forked child would share the parent's connections, and lack its logging thread.
_spawning = multiprocessing.get_context("spawn")


@dataclass
class _Position:
    """One of the children, or the wait for its replacement."""

    child: BaseProcess | None = None
    starts_at: float = 0
    backoff: float = _FIRST_BACKOFF


class Supervisor:
    def __init__(self, work: Work, count: int, *, restart: bool, grace: float, on_exit: Callable[[int], None]) -> None:
        self._work = work
        self._on_exit = on_exit
        self._positions = [_Position() for _ in range(count)]
        self._restart = restart
        self._stop_timeout = grace + _TIME_TO_EXIT
        self._has_started = _spawning.RawValue(c_bool, False)
        self._stopping = self._failed = False

    def run(self) -> int:
        """Return the exit code, after a signal, a failed start-up or the end of a burst."""
        for each in STOP_SIGNALS:
            signal.signal(each, self._on_signal)
        try:
            while self._positions and not self._stopping:
                for position in list(self._positions):
                    self._tend(position)
                time.sleep(_TICK)
        finally:
            self._stop_children()
        return int(self._failed)

    def _on_signal(self, *_: object) -> None:
        self._stopping = True

    def _tend(self, position: _Position) -> None:
        now = time.monotonic()
        if position.child is None:
            if now >= position.starts_at:
                child = _spawning.Process(target=_run_child, args=(self._work, self._has_started, self._stop_timeout))
                child.start()
                position.child, position.starts_at = child, now
                logger.info("Started worker process %d.", child.pid)
        elif (code := position.child.exitcode) is not None and not self._stopping:
            self._on_exit(position.child.pid or 0)
            how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            if not self._restart:
                self._positions.remove(position)
                self._failed |= code != 0
                logger.log(logging.ERROR if code else logging.INFO, "Worker process %d %s.", position.child.pid, how)
            elif code > 0 and not self._has_started.value:
                self._stopping = self._failed = True
                logger.error("Worker process %d %s during start-up. Giving up.", position.child.pid, how)
            else:
                backoff = _FIRST_BACKOFF if now - position.starts_at > _LONGEST_BACKOFF else position.backoff
                logger.warning("Worker process %d %s. Another starts in %g s.", position.child.pid, how, backoff)
                position.child, position.starts_at = None, now + backoff
                position.backoff = min(2 * backoff, _LONGEST_BACKOFF)

    def _stop_children(self) -> None:
        children = [position.child for position in self._positions if position.child]
        for child in children:
            child.terminate()
        deadline = time.monotonic() + self._stop_timeout
        for child in children:
            child.join(max(0, deadline - time.monotonic()))
            if child.is_alive():
                self._failed = True
                logger.error("Worker process %d did not stop in time, and is killed.", child.pid)
                child.kill()
                child.join()


def _run_child(work: Work, has_started: c_bool, stop_timeout: float) -> None:
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=(parent, stop_timeout), daemon=True).start()
    work(lambda: setattr(has_started, "value", True))


def _end_with(parent: BaseProcess, stop_timeout: float) -> None:
    """Stop this process once its parent is gone, even if that was killed and could tell no one."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(stop_timeout)
    os._exit(1)
