"""One child process, as its worker sees it."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from contextvars import Context
from typing import cast

import msgspec

from litestar_queues.errors import QueueError
from litestar_queues.formatting import in_words
from litestar_queues.jobs.outcomes import OutcomeKind
from litestar_queues.service import QueueService
from litestar_queues.tasks import propagation
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.execution.processes import logs, messages
from litestar_queues.worker.execution.processes.group import ProcessGroup, describe_exit
from litestar_queues.worker.execution.processes.pickling import Pickling

_TIME_TO_IMPORT = 120.0
_TIME_TO_READ_LAST_MESSAGES = 1.0


class ChildProcess(asyncio.Protocol):
    """Runs one attempt at a time. It is used on the event loop only.

    ``on_ready`` is called once it can take its first job, and ``on_end`` once it is dead, for whatever cause.
    """

    def __init__(
        self,
        service: QueueService,
        pickling: Pickling,
        context: Context,
        on_ready: Callable[["ChildProcess"], None],
        on_begin: Callable[[Attempt], None],
        on_end: Callable[["ChildProcess"], None],
    ) -> None:
        self.is_alive = True
        self.has_run_a_job = False
        self.cause_of_death = ""
        self._service = service
        self._pickling = pickling
        self._on_ready, self._on_begin = on_ready, on_begin
        self._idle_context = self._context = context.copy()
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._known_tasks: set[str] = set()
        self._log_levels: dict[str, int] = {}
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._streams: dict[int, AsyncIterator[object]] = {}
        self._attempt: Attempt | None = None
        self._ending: asyncio.Future[messages.Ending | None] = self._loop.create_future()
        self._exit_code: asyncio.Future[int] = self._loop.create_future()
        self._hung_up = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._group = ProcessGroup(theirs, self._note_exit)
            except BaseException:
                ours.close()
                raise
        self._allow_time_to_import()
        self._life = self._loop.create_task(self._live(ours), context=context.copy())
        self._life.add_done_callback(lambda _: on_end(self), context=context.copy())

    async def run(self, attempt: Attempt, recipe: messages.Recipe) -> messages.Ending | None:
        """Return how an attempt ended, or ``None`` if the child died. Cancelling this kills the child."""
        name, levels = attempt.task.name, logs.levels()
        run = messages.Run(
            msgspec.structs.astuple(attempt.job),
            self._pickling.dumps(attempt.parent) if attempt.parent else None,
            propagation.capture(self._service.config.propagate) if recipe.variables else None,
            None if name in self._known_tasks else recipe,
            None if levels == self._log_levels else levels,
        )
        self._known_tasks.add(name)
        self._log_levels, self._attempt, self._context = levels, attempt, attempt.context
        self._ending = self._loop.create_future()
        ending = self._ending
        self._allow_time_to_import()
        self._send(run)
        try:
            return await ending
        except asyncio.CancelledError:
            self.kill()
            await asyncio.wait([self._life])  # The job is held until nothing of its attempt runs.
            if ending.cancelled() or attempt.stop_reason is not OutcomeKind.RELEASED:
                raise
            return ending.result()  # Work that is done in spite of a shutdown counts.
        finally:
            self._attempt, self._context = None, self._idle_context

    def kill(self, cause: str = "") -> None:
        self.is_alive, self.cause_of_death = False, self.cause_of_death or cause
        self.kill_after(None)
        self._group.kill()

    def kill_after(self, seconds: float | None, cause: str = "") -> None:
        """Set the child's one deadline, or lift it."""
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self._loop.call_later(seconds, self.kill, cause)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.kill()
        self._hung_up.set_result(None)

    def data_received(self, data: bytes) -> None:
        received, start = self._received, messages.LENGTH.size
        received += data
        while len(received) >= start and len(received) >= (end := start + messages.LENGTH.unpack_from(received)[0]):
            message = messages.read_in_worker(received[start:end])
            del received[:end]
            self._handle(message)

    def _handle(self, message: messages.ToWorker) -> None:
        attempt = self._attempt
        match message:
            case messages.Ready():
                self._on_ready(self)
            case messages.Begun() if attempt:
                self.kill_after(None)
                attempt.awaits_process = False
                self._on_begin(attempt)
            case messages.Returned() | messages.Raised() | messages.NotLoaded() if not self._ending.done():
                self.has_run_a_job = True
                self._ending.set_result(message)
            case messages.Progressed(progress) if attempt:
                attempt.set_progress(progress)
            case messages.Logged(attributes):
                self._context.copy().run(logs.handle, attributes)
            case messages.Call(call_id):
                self._calls[call_id] = call = self._loop.create_task(
                    self._answer(message), context=self._context.copy()
                )
                call.add_done_callback(lambda _: self._calls.pop(call_id))
            case messages.CancelCall(call_id) if call_id in self._calls:
                self._calls[call_id].cancel()
            case messages.CloseStream(stream_id):
                self._streams.pop(stream_id, None)  # The loop closes a generator that is dropped.

    async def _answer(self, call: messages.Call) -> None:
        try:
            if call.context:
                propagation.restore(self._service.config.propagate, call.context)
            method, (args, kwargs) = getattr(self._service, call.method), self._pickling.loads(call.arguments)
            if call.stream_id is None:
                value = await method(*args, **kwargs)
            else:
                if call.stream_id not in self._streams:
                    self._streams[call.stream_id] = method(*args, **kwargs)
                value = await anext(self._streams[call.stream_id])
            self._send(messages.Reply(call.call_id, self._pickling.dumps(value), is_error=False))
        except Exception as error:
            self._send(messages.Reply(call.call_id, self._pickling.dump_error(error), is_error=True))

    def _send(self, message: messages.ToChild) -> None:
        if not self._transport.is_closing():
            self._transport.write(messages.framed(message))

    def _allow_time_to_import(self) -> None:
        self.kill_after(_TIME_TO_IMPORT, f"was still importing after {in_words(_TIME_TO_IMPORT)}, and was killed")

    def _note_exit(self, code: int) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._exit_code.set_result, code)

    async def _live(self, ours: socket.socket) -> None:
        transport = None
        try:
            transport, _ = await self._loop.create_unix_connection(lambda: self, sock=ours)
            self.kill(describe_exit(await asyncio.shield(self._exit_code)))
            await asyncio.wait([self._hung_up], timeout=_TIME_TO_READ_LAST_MESSAGES)
        finally:
            self.kill("was killed as its worker ended")
            (transport or ours).close()
            for call in self._calls.values():
                call.cancel()
            self._streams.clear()
            if not self._ending.done():
                self._ending.set_result(None)

    def death(self) -> QueueError:
        return QueueError(f"The task's process {self.cause_of_death}.")
