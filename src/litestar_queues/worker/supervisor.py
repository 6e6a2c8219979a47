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
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
# Beyond the shutdown grace, for the app's own shutdown hooks.
_TIME_TO_EXIT = 10.0
# A forked child would share the parent's connections, and lack its logging thread.
_spawning = multiprocessing.get_context("spawn")


@dataclass
class _Place:
    """One of the children, or the wait for its replacement."""

    child: BaseProcess | None = None
    starts_at: float = 0
    pause: float = _FIRST_PAUSE


class Supervisor:
    def __init__(self, work: Work, count: int, *, restart: bool, grace: float, on_exit: Callable[[int], None]) -> None:
        self._work = work
        self._on_exit = on_exit
        self._places = [_Place() for _ in range(count)]
        self._restart = restart
        self._patience = grace + _TIME_TO_EXIT
        self._has_worked = _spawning.RawValue(c_bool, False)
        self._stopping = self._failed = False

    def run(self) -> int:
        """Return the exit code, after a signal, a failed start-up or the end of a burst."""
        for each in STOP_SIGNALS:
            signal.signal(each, self._on_signal)
        try:
            while self._places and not self._stopping:
                for place in list(self._places):
                    self._tend(place)
                time.sleep(_TICK)
        finally:
            self._stop_children()
        return int(self._failed)

    def _on_signal(self, *_: object) -> None:
        self._stopping = True

    def _tend(self, place: _Place) -> None:
        now = time.monotonic()
        if place.child is None:
            if now >= place.starts_at:
                child = _spawning.Process(target=_run_child, args=(self._work, self._has_worked, self._patience))
                child.start()
                place.child, place.starts_at = child, now
                logger.info("Started worker process %d.", child.pid)
        elif (code := place.child.exitcode) is not None and not self._stopping:
            self._on_exit(place.child.pid or 0)
            how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            if not self._restart:
                self._places.remove(place)
                self._failed |= code != 0
                logger.log(logging.ERROR if code else logging.INFO, "Worker process %d %s.", place.child.pid, how)
            elif code > 0 and not self._has_worked.value:
                self._stopping = self._failed = True
                logger.error("Worker process %d %s during start-up. Giving up.", place.child.pid, how)
            else:
                pause = _FIRST_PAUSE if now - place.starts_at > _LONGEST_PAUSE else place.pause
                logger.warning("Worker process %d %s. Another starts in %g s.", place.child.pid, how, pause)
                place.child, place.starts_at, place.pause = None, now + pause, min(2 * pause, _LONGEST_PAUSE)

    def _stop_children(self) -> None:
        children = [place.child for place in self._places if place.child]
        for child in children:
            child.terminate()
        deadline = time.monotonic() + self._patience
        for child in children:
            child.join(max(0, deadline - time.monotonic()))
            if child.is_alive():
                self._failed = True
                logger.error("Worker process %d did not stop in time, and is killed.", child.pid)
                child.kill()
                child.join()


def _run_child(work: Work, has_worked: c_bool, patience: float) -> None:
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=(parent, patience), daemon=True).start()
    work(lambda: setattr(has_worked, "value", True))


def _end_with(parent: BaseProcess, patience: float) -> None:
    """Stop this process once its parent is gone, even if that was killed and could tell no one."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(patience)
    os._exit(1)
