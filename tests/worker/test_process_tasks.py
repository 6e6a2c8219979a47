"""Tasks with executor="process". A child takes a second to start, so each test gets much out of one."""

import importlib
import logging
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from zoneinfo import ZoneInfo

import psutil
import pytest
from litestar import Litestar
from litestar.datastructures import State
from litestar.di import Provide

from litestar_queues import ConfigurationError, JobLogFilter, QueueConfig, QueuePlugin, QueueService, Worker, task
from litestar_queues.testing import QueueTester
from tests.support import process_tasks as tasks
from tests.support.queue import until

ALL = [each for each in vars(tasks).values() if isinstance(each, type(tasks.pid)) and each is not tasks.write_ledger]


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


async def pids_in(file):
    await until(file.exists, 60)
    return [int(each) for each in file.read_text().split()]


async def result_of(service, task, *args):
    job = await (await service.enqueue(task, *args)).wait(60)
    assert job.status == "completed", job.record.failures
    return job.result


async def progress_of(job):
    async def reported():
        progress = (await job.refresh()).record.progress
        return progress and progress.done and progress

    return await until(reported, 60)


def in_memory(**settings):
    return QueueConfig(**{"queue_backend": "memory", "tasks": ALL} | settings)


async def test_one_child_runs_job_after_job_and_ends_with_its_worker(open_service, caplog):
    caplog.set_level(logging.INFO, "shop")
    caplog.handler.addFilter(log_filter := JobLogFilter())
    service = await open_service(tasks=ALL)
    order = tasks.Order(1, datetime(2030, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")))
    async with Worker(service):
        child = await result_of(service, tasks.pid)
        following, padding = await result_of(service, tasks.next_order, order, "x" * 700_000)
        job = await (await service.enqueue(tasks.describe.using(metadata={"by": "Ada"}))).wait(60)
        assert await result_of(service, tasks.pid) == child != os.getpid()
    caplog.handler.removeFilter(log_filter)

    assert (following.id, following.placed.tzinfo, padding) == (2, ZoneInfo("Asia/Tokyo"), 700_000)
    assert job.result == {"job_id": job.id, "task": "describe", "attempt": 1, "metadata": {"by": "Ada"}}
    assert job.record.progress.done == 20_000
    packed, failed = [each for each in caplog.records if each.name == "shop"]
    assert (packed.message, packed.depot, packed.job_id, packed.process) == ("Packed 3 boxes", "north", job.id, child)
    assert "KeyError: 'label'" in failed.exc_text
    await until(lambda: not psutil.pid_exists(child))


async def test_a_task_uses_the_queue_through_its_worker(open_service):
    service = await open_service(tasks=ALL)
    async with Worker(service, concurrency=1):  # So a task that waits has to lend its slot.
        seen = await result_of(service, tasks.fan_out)
        assert await result_of(service, tasks.fan_out_blocking) == 42
        first = await (await service.enqueue(tasks.again.using(key="own"), True)).wait(60)
        assert first.result not in (None, first.id)
    async with Worker(service):
        assert (await result_of(service, tasks.follow))[-1] == 10

    assert seen["results"] == [2, 4, 6]
    assert seen["errors"] == ["PayloadError", "UnknownTaskError", "ConfigurationError", "TimeoutError"]
    later = await service.get_job(seen["later"])
    assert (later.status, later.priority, later.key, later.metadata) == ("scheduled", 4, "later", {"a": 1})


async def test_exceptions_steer_the_job_as_they_do_in_the_worker():
    raised = {}

    @contextmanager
    def note_error(job):
        try:
            yield
        except BaseException as error:
            raised[job.record.args[0]] = error

    async with QueueTester(QueueService(in_memory(hooks=[note_error]))) as queue:
        for how in ("declined", "fail", "retry", "snooze", "exit", "unpicklable"):
            await tasks.charge.enqueue(how)
        ran = await queue.run_due()
        now, child = await queue.now(), await tasks.pid.enqueue()
        await queue.run_due()
        child = (await child.refresh()).result

    jobs = {each.args[0]: each for each in ran if each.task_name == "charge"}
    assert {how: (each.status, each.retry_count) for how, each in jobs.items()} == {
        "declined": ("scheduled", 1),
        "fail": ("failed", 0),
        "retry": ("scheduled", 1),
        "snooze": ("scheduled", 0),
        "exit": ("failed", 0),
        "unpicklable": ("failed", 0),
    }
    assert 440 < (jobs["retry"].scheduled_at - now).total_seconds() <= 500
    assert 840 < (jobs["snooze"].scheduled_at - now).total_seconds() <= 900
    assert jobs["declined"].error == "Declined: declined with 51"
    first_frame = jobs["declined"].failures[0].traceback.splitlines()[1]
    assert "process_tasks.py" in first_frame and first_frame.endswith("in charge")
    assert [jobs["fail"].id, "Fail: no card", ["fail"]] in [each.result for each in ran if each.task_name == "refund"]
    assert (type(raised["declined"]), raised["declined"].code) == (tasks.Declined, 51)
    assert "raise errors[how]" in raised["declined"].__notes__[0]
    assert "snooze" not in raised
    await until(lambda: not psutil.pid_exists(child))


@pytest.mark.parametrize("stop", ["timeout", "cancel", "shutdown"])
async def test_a_stop_kills_the_child_and_what_it_started(stop, tmp_path):
    config = in_memory()
    config.worker.shutdown_grace = 0.6
    async with QueueService(config) as service:
        async with Worker(service):
            # The timeout is shorter than a child's start, which does not count.
            job = await tasks.stuck.using(timeout=0.9 if stop == "timeout" else 60).enqueue(tmp_path / "pids")
            pids = await pids_in(tmp_path / "pids")
            if stop == "cancel":
                assert await service.cancel_job(job.id)
            if stop != "shutdown":
                await job.wait(20)
                assert is_gone(pids[0])
        record = (await job.refresh()).record

    await until(lambda: all(map(is_gone, pids)))
    assert record.status == {"timeout": "failed", "cancel": "cancelled", "shutdown": "pending"}[stop]
    assert (record.retry_count, record.progress.done) == (0, 1)
    assert stop != "timeout" or "ran past its timeout" in record.error


async def test_what_a_child_started_ends_before_its_crash_is_recorded(tmp_path):
    async with QueueService(in_memory()) as service, Worker(service):
        job = await tasks.stuck.enqueue(tmp_path / "pids")
        pids = await pids_in(tmp_path / "pids")
        os.kill(pids[0], signal.SIGKILL)
        assert "was killed by SIGKILL" in (await job.wait(60)).error
        assert sys.platform != "linux" or all(map(is_gone, pids))


async def test_a_stop_reaches_other_sessions_where_orphans_cannot_be_adopted(tmp_path, monkeypatch):
    async with QueueService(in_memory()) as service, Worker(service):
        monkeypatch.setattr(sys, "platform", "darwin")
        job = await tasks.stuck.enqueue(tmp_path / "pids", with_daemon=False)
        pids = await pids_in(tmp_path / "pids")
        os.killpg(pids[-1], signal.SIGSTOP)
        assert await service.cancel_job(job.id)
        await until(lambda: all(map(is_gone, pids)))


async def test_a_child_ends_with_its_guard(tmp_path):
    async with QueueService(in_memory()) as service, Worker(service):
        job = await tasks.gated.enqueue(tmp_path / "gate")
        child = int((await progress_of(job)).message)
        psutil.Process(child).parent().kill()
        assert "was killed by SIGKILL" in (await job.wait(60)).error
        await until(lambda: is_gone(child))


async def test_a_job_that_is_released_before_its_child_is_up_keeps_its_expiry():
    config = in_memory()
    config.worker.shutdown_grace = 0
    async with QueueService(config) as service:
        job = await tasks.describe.using(expires=3600).enqueue()
        async with Worker(service):
            await until(lambda: service.count_jobs(status="running"))
        record = (await job.refresh()).record
    assert (record.status, record.expires_at is None) == ("pending", False)


async def test_a_crash_fails_its_own_attempt_alone(tmp_path):
    async with QueueService(in_memory()) as service, Worker(service):
        bystander = await tasks.gated.enqueue(tmp_path / "gate")
        spared = int((await progress_of(bystander)).message)
        os.kill(spared, signal.SIGTERM)  # As systemd sends to every process of a service.
        killed = await (await tasks.crash.using(retries=1, retry_backoff=0).enqueue("kill")).wait(60)
        exited = await (await tasks.crash.enqueue("exit")).wait(60)
        (tmp_path / "gate").touch()
        assert (await bystander.wait(20)).result == spared

        os.kill(spared, signal.SIGKILL)  # An idle child's death costs no job anything.
        assert await result_of(service, tasks.pid) != spared

    assert killed.status == "completed", killed.error
    assert "was killed by SIGKILL, which may mean that memory ran out" in killed.record.failures[0].error
    assert (exited.status, exited.error) == ("failed", "QueueError: The task's process exited with code 3.")


async def test_context_variables_go_to_the_child_and_on_to_the_jobs_that_it_enqueues():
    async with QueueTester(QueueService(in_memory(propagate=[tasks.tenant]))) as queue:
        token = tasks.tenant.set("acme")
        await tasks.whose.enqueue("globex")
        tasks.tenant.reset(token)
        await tasks.whose.enqueue()

        assert [each.result for each in await queue.run_due()] == ["acme", None, "globex"]


async def test_a_task_may_have_a_pool_of_its_own():
    async with QueueTester(QueueService(in_memory())) as queue:
        await tasks.squares.enqueue("fork")
        await tasks.squares.enqueue("spawn")

        assert [each.result for each in await queue.run_due()] == [[0, 1, 4, 9]] * 2


def ledger_app(prefix):
    dependencies = {"ledger": Provide(tasks.provide_ledger), "prefix": prefix}
    return Litestar(plugins=[QueuePlugin(in_memory(tasks=[tasks.write_ledger]))], dependencies=dependencies)


async def test_providers_run_in_the_child(tmp_path):
    async with QueueTester(ledger_app(Provide(tasks.provide_prefix))) as queue:
        await tasks.write_ledger.enqueue(str(tmp_path / "ledger"))
        [job] = await queue.run_due()

    assert (tmp_path / "ledger").read_text() == f"{job.result}:"


async def from_state(state: State) -> str:
    return state.prefix


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        (Provide(from_state), "'prefix', which needs 'state', but the app's state stays"),
        (Provide(lambda: "", sync_to_thread=False), "'prefix', whose provider a child process cannot import"),
    ],
)
async def test_a_dependency_that_cannot_work_in_a_child_is_refused_at_start_up(prefix, message):
    app = ledger_app(prefix)
    async with app.plugins.get(QueuePlugin).service as service:
        with pytest.raises(ConfigurationError, match=f"process_tasks.py.* needs 'ledger', which needs {message}"):
            await Worker(service, app=app).run()


async def test_a_context_variable_that_a_child_cannot_import_is_refused_at_start_up():
    async with QueueService(in_memory(propagate=[ContextVar("region")])) as service:
        with pytest.raises(ConfigurationError, match="cannot import the propagated context variable 'region'"):
            await Worker(service).run()


def test_a_task_that_a_child_cannot_import_is_refused_where_it_is_declared():
    with pytest.raises(ConfigurationError, match=r"test_process_tasks.py, line \d+.*declared inside a function"):

        @task(executor="process")
        def local(): ...

    with pytest.raises(ConfigurationError, match="not declared in a file"):
        exec("@task(executor=' Process ')\ndef typed_in(): ...", {"task": task})
    with pytest.raises(ConfigurationError, match="executor must be one of 'process', not 'fork'"):
        task(executor="fork")(tasks.square)
    with pytest.raises(ConfigurationError, match=r"goes in @task\(executor"):
        tasks.double.using(executor="process")


def test_a_script_without_a_main_block_is_refused(tmp_path):
    (tmp_path / "script.py").write_text("from litestar_queues import task\n@task(executor='process')\ndef work(): ...")
    finished = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=60)

    assert "script.py, line 2" in finished.stderr and "would run the whole script again" in finished.stderr


async def test_a_module_that_breaks_in_the_child_fails_the_attempt_until_it_is_mended(tmp_path, monkeypatch):
    source = "from litestar_queues import task\nsize = task('size', executor='process')(lambda: 7)"
    (module := tmp_path / "breakable.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    size = importlib.import_module("breakable").size
    del sys.modules["breakable"]
    module.write_text("import not_installed")
    async with QueueTester() as queue:
        await size.using(retries=1).enqueue()
        [broken] = await queue.run_due()
        module.write_text(source)
        [mended] = await queue.advance(3600)

    assert f"cannot import task 'size' from {module}. ModuleNotFoundError" in broken.error
    assert mended.result == 7, mended.error


SCRIPT = """
from dataclasses import dataclass
from litestar_queues import task
from litestar_queues.testing import QueueTester
from . import STEP

@dataclass
class Count:
    value: int

def heavy(function):
    return task(executor="process")(function)

@heavy
async def count(last: Count) -> int:
    if last.value:
        await count.enqueue(Count(last.value - STEP))
    return last.value

if __name__ == "__main__":
    with QueueTester().sync as queue:
        queue.service.sync.enqueue(count, Count(1))
        print([job.result for job in queue.run_due()])
"""


def test_a_module_that_is_run_as_a_script_shares_its_classes_with_its_children(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").write_text("STEP = 1")
    (tmp_path / "shop/script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "shop.script"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert finished.stdout == "[1, 0]\n", finished.stderr


async def test_coroutines_that_a_task_leaves_go_on_after_a_success_and_end_with_a_failure(open_service, tmp_path):
    gate, done = tmp_path / "gate", tmp_path / "done"
    async with Worker(service := await open_service(tasks=ALL)):
        child = await result_of(service, tasks.leave_work, gate, done, False)
        gate.touch()
        await until(done.exists)

        failed = await (await tasks.leave_work.enqueue(tmp_path / "shut", done, True)).wait(60)
        assert failed.error == f"ConnectionError: {child}"
        await until(lambda: is_gone(child))


async def test_sigterm_for_every_process_fails_no_job_however_early_it_comes(open_service):
    others = set(psutil.Process().children(recursive=True))

    async def is_signalled_to_the_end():
        for each in psutil.Process().children(recursive=True):  # Parents come first, as with systemd.
            with suppress(psutil.NoSuchProcess):
                if each not in others and (each.name() == "sleep" or "execution.processes" in str(each.cmdline())):
                    each.terminate()
        return (await job.refresh()).record.failures

    async with Worker(await open_service(tasks=ALL)):
        job = await tasks.run_program.using(retry_backoff=60).enqueue()
        assert "CalledProcessError" in (await until(is_signalled_to_the_end, 60))[0].error
        assert job.status != "failed"
