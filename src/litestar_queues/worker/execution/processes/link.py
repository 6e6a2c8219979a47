"""A child's end of the socket to its worker. Any thread may use it."""

import asyncio
import itertools
import logging
import os
import socket
import threading
import traceback
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property
from queue import SimpleQueue
from typing import Any

from litestar_queues.blocking import LoopThread
from litestar_queues.errors import QueueError
from litestar_queues.worker.execution.processes import messages


class Link:
    def __init__(self, descriptor: int) -> None:
        self.jobs: SimpleQueue[messages.Run] = SimpleQueue()
        self.is_in_fork = False
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._sending = threading.RLock()
        self._replies: dict[int, Future[messages.Reply]] = {}
        self._call_ids = itertools.count()
        os.register_at_fork(after_in_child=self._leave_to_parent)
        threading.Thread(target=self._read, name="litestar-queues-link", daemon=True).start()

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """A loop that goes on while a task has the main thread."""
        return LoopThread("litestar-queues-sync").loop

    def check(self) -> None:
        if self.is_in_fork:
            raise QueueError("A process that a task has started cannot use the queue. Use it from the task itself.")

    def send(self, message: messages.ToWorker) -> None:
        self.check()
        data = messages.framed(message)
        with self._sending:
            self._socket.sendall(data)

    def log(self, attributes: dict[str, Any]) -> None:
        if self.is_in_fork:
            logging.StreamHandler().handle(logging.makeLogRecord(attributes))
        else:
            self.send(messages.Logged(attributes))

    async def call(self, method: str, arguments: bytes, context: str | None, stream_id: int | None) -> messages.Reply:
        call_id = next(self._call_ids)
        self._replies[call_id] = reply = Future[messages.Reply]()
        try:
            self.send(messages.Call(call_id, method, arguments, context, stream_id))
            return await asyncio.wrap_future(reply)
        except asyncio.CancelledError:
            self.send(messages.CancelCall(call_id))
            raise
        finally:
            del self._replies[call_id]

    def _read(self) -> None:
        try:
            with self._socket.makefile("rb") as file:
                while header := file.read(messages.LENGTH.size):
                    message = messages.read_in_child(file.read(messages.LENGTH.unpack(header)[0]))
                    if isinstance(message, messages.Run):
                        self.jobs.put(message)
                        continue
                    with suppress(KeyError, InvalidStateError):  # The call was cancelled.
                        self._replies[message.call_id].set_result(message)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _leave_to_parent(self) -> None:
        """Two processes that wrote to one socket would garble each other's messages."""
        if not self.is_in_fork:
            self.is_in_fork = True
            os.close(self._socket.detach())
