"""A child and all that it starts, as one process group that ends together and never outlives its worker.

The child is a new interpreter: a fork would inherit the worker's connections and the locks that its threads hold.
``multiprocessing`` is not used, since it allows no children to a daemonic process, which a server's may be.

The group's leader is a guard, a bare interpreter that kills the group once the worker is gone. The child could not do
that itself while a task holds the GIL. The guard is reaped last, so the group's id cannot pass to another meanwhile.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

# The pipe closes with the worker, unless a fork of the worker holds it too. Hence the look at the parent.
_GUARD = """\
import os, select, signal, sys  # litestar-queues guard
for each in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
    signal.signal(each, signal.SIG_IGN)
while os.getppid() == int(sys.argv[1]) and not select.select([0], [], [], 0.5)[0]:
    pass
os.killpg(0, signal.SIGKILL)
"""
# A service manager may send SIGTERM to every process. The worker decides how long its jobs may then go on.
_CHILD = f"""\
import json, signal, sys  # litestar-queues child
signal.signal(signal.SIGTERM, lambda *_: None)
descriptor, sys.path[:], sys.argv[:] = json.loads(sys.argv[1])
from {__package__}.main import main
main(descriptor)
"""


class ProcessGroup:
    """``on_exit`` gets the child's exit code, on another thread, once the child has ended and the rest is killed."""

    def __init__(self, childs_end: socket.socket, on_exit: Callable[[int], None]) -> None:
        self._lock = threading.Lock()
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD, str(os.getpid())], stdin=subprocess.PIPE, process_group=0
        )
        try:
            surroundings = json.dumps([childs_end.fileno(), sys.path, sys.argv], default=str)
            self._child = subprocess.Popen(
                [sys.executable, "-P", *["-O"] * sys.flags.optimize, "-c", _CHILD, surroundings],
                stdin=subprocess.DEVNULL,
                pass_fds=[childs_end.fileno()],
                process_group=self._guard.pid,
            )
            threading.Thread(target=self._reap, args=(on_exit,), name="litestar-queues-child", daemon=True).start()
        except BaseException:
            self._end()
            raise

    def kill(self) -> None:
        with self._lock:
            self._kill_group()
        self._child.kill()  # It may have left the group.

    def _kill_group(self) -> None:
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # Only zombies are left.
                os.killpg(self._guard.pid, signal.SIGKILL)

    def _end(self) -> None:
        with self._lock, self._guard:
            self._kill_group()

    def _reap(self, on_exit: Callable[[int], None]) -> None:
        code = self._child.wait()
        self._end()
        on_exit(code)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", which may mean that memory ran out" if -code == signal.SIGKILL else "")
