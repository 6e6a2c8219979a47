"""A child and all that it starts, as one process group that ends together and never outlives its worker.

The child is a new interpreter: a fork would inherit the worker's connections and the locks that its threads hold.
``multiprocessing`` is not used, since it allows no children to a daemonic process, which a server's may be.

The group's leader is the child's parent, the program in ``guard.py``. It is reaped last, so the group's id cannot pass
to another meanwhile.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from litestar_queues.worker.signals import sigterm_blocked

_GUARD = Path(__file__).with_name("guard.py")
# A service manager may send SIGTERM to every process. The worker decides how long its jobs may then go on.
_CHILD = f"""\
import json, signal, sys  # litestar-queues child
signal.signal(signal.SIGTERM, lambda *_: None)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
descriptor, sys.path[:], sys.argv[:] = json.loads(sys.argv[1])
from {__package__}.main import main
main(descriptor)
"""


class ProcessGroup:
    """``on_exit`` gets the child's exit code, on another thread, once the child has ended and the rest is killed."""

    def __init__(self, childs_end: socket.socket, on_exit: Callable[[int], None]) -> None:
        descriptor = childs_end.fileno()
        surroundings = json.dumps([descriptor, sys.path, sys.argv], default=str)
        child = [sys.executable, "-P", *["-O"] * sys.flags.optimize, "-c", _CHILD, surroundings]
        guard = [sys.executable, "-I", "-S", str(_GUARD), sys.platform, str(os.getpid()), str(descriptor)]
        self._lock = threading.Lock()
        self._line, guards_end = socket.socketpair()
        with ExitStack() as undo, guards_end:
            undo.enter_context(self._line)
            with sigterm_blocked():
                self._guard = subprocess.Popen(
                    [*guard, *child], stdin=guards_end.fileno(), pass_fds=[descriptor], process_group=0
                )
            undo.callback(self._end)
            threading.Thread(target=self._reap, args=(on_exit,), name="litestar-queues-child", daemon=True).start()
            undo.pop_all()

    def kill(self) -> None:
        with self._lock, suppress(OSError):  # The guard has ended.
            self._line.shutdown(socket.SHUT_WR)
            os.kill(self._guard.pid, signal.SIGCONT)  # The group may have been stopped.

    def _end(self) -> None:
        # Either error means that only zombies are left.
        with self._lock, self._guard, self._line, suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)

    def _reap(self, on_exit: Callable[[int], None]) -> None:
        self._line.setblocking(True)  # Whatever an app has given to `setdefaulttimeout`.
        reported = self._line.recv(16)
        self._end()
        on_exit(int(reported or self._guard.returncode))


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", which may mean that memory ran out" if -code == signal.SIGKILL else "")
