"""Tasks as people declare and call them: factories, reloads, methods, late imports and chained options."""

import importlib
import os
import runpy
import subprocess
import sys
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING
from uuid import uuid4

import pytest
from litestar import Litestar
from litestar.di import NamedDependency, Provide

from litestar_queues import INJECTED, ConfigurationError, PayloadError, QueueConfig, QueueError, QueuePlugin, task
from litestar_queues.testing import QueueTester

if TYPE_CHECKING:
    from decimal import Decimal as Amount
    from uuid import UUID as Ticket

    from litestar.datastructures import State

FACTORY = """
from litestar_queues import task
def make(channel):
    @task
    def send(): return channel
    return send
"""


def sender(channel, name=None):
    @task(name)
    async def send() -> str:
        return channel

    return send


def provider_of(text):
    async def provide() -> str:
        return text

    return provide


def add(first: int, second: int) -> int:
    return first + second


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports modules, which leave with the test."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield write
    for each in tmp_path.glob("*.py"):
        sys.modules.pop(each.stem, None)


async def test_two_tasks_of_one_factory_need_names_of_their_own(open_service):
    mail, sms = sender("mail"), sender("sms")
    for settings in ({}, {"tasks": [mail, sms]}):
        with pytest.raises(ConfigurationError, match="Two tasks are named 'send'"):
            await open_service(**settings)
    named = [sender("mail", "mail"), sender("sms", "sms")]
    async with QueueTester(await open_service(tasks=named)) as queue:
        for each in named:
            await each.enqueue()
        assert [job.result for job in await queue.run_due()] == ["mail", "sms"]


async def test_a_second_task_of_a_factory_does_not_take_over_a_running_service(queue):
    mail = sender("mail")
    await mail.enqueue()
    with pytest.raises(ConfigurationError, match="Two tasks are named 'send'"):
        await sender("sms").enqueue()
    assert [job.result for job in await queue.run_due()] == ["mail"]


async def test_one_function_with_two_schedules_loses_neither(open_service):
    daily = task(cron="@daily", args=(1, 2))(add)
    hourly = task("hourly", cron="@hourly", args=(1, 2))(daily)
    async with QueueTester(await open_service()) as queue:
        assert {each.name for each in await queue.service.list_schedules()} == {"add", "hourly"}
    assert hourly(1, 2) == 3
    task("twice", cron="@daily", args=(1, 2))(add)
    task("twice", cron="@hourly", args=(1, 2))(add)
    with pytest.raises(ConfigurationError, match="Two tasks are named 'twice'"):
        await open_service()


async def test_a_pasted_definition_clashes_with_its_original(open_service, module):
    module("pasted", "from litestar_queues import task\n" + 2 * "@task\ndef send(): ...\n")
    with pytest.raises(ConfigurationError, match=r"from line 2.*from line 4"):
        await open_service()


async def test_a_reload_replaces_tasks_even_those_of_another_modules_factory(open_service, module):
    module("factory", FACTORY)
    module("channels", "import factory\nsend = factory.make('old')")
    module("channels", "import factory\nsend = factory.make('new')")
    async with QueueTester(await open_service()) as queue:
        await queue.service.enqueue("send")
        assert [job.result for job in await queue.run_due()] == ["new"]


async def test_a_file_that_is_imported_by_two_paths_has_each_task_once(open_service, module, tmp_path):
    imported = module("twice", FACTORY + "send = make(object())")
    (tmp_path / "link").symlink_to(tmp_path)
    as_script = runpy.run_path(str(tmp_path / "link" / "twice.py"))
    async with QueueTester(await open_service()) as queue:
        await imported.send.enqueue()
        await as_script["send"].enqueue()
        assert [job.status for job in await queue.run_due()] == 2 * ["completed"]


async def test_an_app_factory_may_declare_its_tasks_for_each_service_and_that_is_logged(open_service, caplog):
    for channel in ("first", "second"):
        send = sender(channel)
        async with QueueTester(await open_service()) as queue:
            await queue.service.enqueue(send)
            assert [job.result for job in await queue.run_due()] == [channel]
    assert caplog.text.count("Task 'send' is declared again") == 1


async def test_annotations_resolve_as_a_handlers_do(url):
    from decimal import Decimal
    from uuid import UUID

    @task
    async def pay(ticket: "Ticket", rate: "NamedDependency[Amount]", state: "State") -> "Amount":
        return rate * ticket.version * state.factor

    later = pay.using(priority=1)
    app = Litestar(
        plugins=[QueuePlugin(QueueConfig(queue_backend=url))],
        dependencies={"rate": Provide(lambda: Decimal("1.5"), sync_to_thread=False)},
        signature_namespace={"Ticket": UUID, "Amount": Decimal},
        logging_config=None,
    )
    app.state.factor = 2
    async with QueueTester(app) as queue:
        await later.enqueue(uuid4())
        assert [job.result for job in await queue.run_due()] == [Decimal(12)]


async def test_a_parameter_whose_default_is_injected_is_a_dependency(url):
    @task
    async def greet(name: str, greeting: NamedDependency[str] = INJECTED, *, mark: str = INJECTED) -> str:
        return f"{greeting.title()}, {name}{mark}"

    def app(**given):
        providers = {name: Provide(provider_of(each)) for name, each in given.items()}
        return Litestar(plugins=[QueuePlugin(QueueConfig(queue_backend=url))], dependencies=providers)

    async with QueueTester(app(greeting="hello", mark="!")) as queue:
        await greet.enqueue("Ada")
        with pytest.raises(PayloadError):
            await greet.enqueue("Ada", "hi")
        assert [job.result for job in await queue.run_due()] == ["Hello, Ada!"]
    with pytest.raises(QueueError, match="Pass it yourself"):
        await greet("Ada")
    with pytest.raises(ExceptionGroup) as refusal:
        await QueueTester(app(greeting="hello")).__aenter__()
    assert refusal.group_contains(ConfigurationError, match="needs 'mark'")


async def test_a_delay_that_has_passed_runs_now_and_metadata_adds_up(queue):
    adding = task(add).using(metadata={"tenant": 1, "step": 1})
    await adding.using(delay=-0.001, metadata={"step": 2}).enqueue(1, 2)
    await adding.using(delay=timedelta(hours=-1)).enqueue(1, 2)
    await adding.using(metadata=None).enqueue(1, 2)
    assert [job.metadata for job in await queue.run_due()] == [{"tenant": 1, "step": 2}, {"tenant": 1, "step": 1}, {}]


def test_calling_a_task_with_options_is_refused():
    with pytest.raises(ConfigurationError, match=r"using\(\.\.\.\)\.enqueue"):
        task(add).using(delay=60)(1, 2)


async def test_partials_bound_methods_and_static_methods_are_tasks(queue):
    class Counter:
        start = 10

        async def plus(self, amount: int) -> int:
            return self.start + amount

        @task
        @staticmethod
        async def twice(amount: int) -> int:
            return 2 * amount

    tasks = task(partial(add, 1)), task("add 2")(partial(add, second=2)), task(Counter().plus), Counter.twice
    for each in tasks:
        await each.enqueue(5)
        with pytest.raises(PayloadError, match="Expected `int`"):
            await each.enqueue("five")
    assert {job.task_name: job.result for job in await queue.run_due()} == {
        "add": 6,
        "add 2": 7,
        "plus": 15,
        "twice": 10,
    }


def test_a_method_is_refused_with_the_reason():
    class Mailer:
        def send(self, to: str): ...

        def make(cls): ...

    for method in (Mailer.send, classmethod(Mailer.make)):
        with pytest.raises(ConfigurationError, match=r"cannot go on the method.*static method"):
            task(method)


def test_app_dir_leads_to_the_apps_own_store_from_any_folder(tmp_path):
    home, elsewhere = tmp_path / "shop", tmp_path / "elsewhere"
    home.mkdir()
    elsewhere.mkdir()
    (home / "app.py").write_text(
        "import litestar, litestar_queues\napp = litestar.Litestar(plugins=[litestar_queues.QueuePlugin()])"
    )

    def stores_after_a_command(*options):
        command = [sys.executable, "-m", "litestar", *options, "--app", "app:app", "queues", "enqueue", "anything"]
        subprocess.run(command, cwd=elsewhere, env=os.environ, check=True, capture_output=True, timeout=60)
        return [each.parent for each in tmp_path.glob("*/litestar-queues.db")]

    assert stores_after_a_command("--app-dir", "../shop") == [home]
    for each in home.glob("litestar-queues.db*"):
        each.rename(elsewhere / each.name)
    assert stores_after_a_command(f"--app-dir={home}") == [elsewhere]
