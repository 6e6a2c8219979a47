"""What operators and clients are shown of a job."""

import importlib
import re
from pathlib import Path
from typing import Any

import pytest
from litestar import Litestar, get
from litestar.testing import AsyncTestClient

from litestar_queues import ConfigurationError, QueueConfig, QueuedTaskRecord, QueuePlugin, TaskResult, task
from litestar_queues.testing import QueueTester

SECRET = "hunter" + "2"


async def test_secrets_are_masked_wherever_they_stand_and_nothing_else_is(open_service):
    names = "auth pass jwt otp cvv card_number ssh_key session_id apiKey X-Auth-Token db_pass accesstoken tokens myIban"
    secrets = dict.fromkeys(names.split(), SECRET) | {
        "pairs": [["Authorization", SECRET], {"name": "Cookie", "value": SECRET}, f"X-Api-Key: {SECRET}"],
        "urls": [
            f"postgres://me:{SECRET}@db/shop",
            f"redis://:a/b@{SECRET}@db",
            f"https://a.test/?page=1&token={SECRET}",
        ],
    }
    harmless = {
        "tokens_used": 12,
        "max_tokens": 5,
        "token_count": 1,
        "tokenizer": "bpe",
        "author": "Ada",
        "passed": True,
        "passenger": "Ada",
        "shipping": "fast",
        "key": "k",
        "pair": ["Accept", "*/*"],
        "caribana": 1,
        "url": "https://a.test:8443/@ada?page=1",
    }

    @task
    async def call(options: dict[str, Any], headers: list[tuple[bytes, bytes]], shown: Any) -> dict[str, Any]:
        return options

    async with QueueTester(await open_service(secret_names=["iban"])) as queue:
        await call.using(metadata=secrets).enqueue(secrets, [(b"cookie", b"x")], harmless)
        [job] = await queue.run_due()
    shown = job.to_dict()
    assert SECRET not in str(shown)
    assert re.findall(f".{{6}}{SECRET}", str(job.summary())) == [f"token={SECRET}"], "A signed link must work."
    assert shown["arguments"]["options"]["urls"][0] == "postgres://me:***@db/shop"
    assert shown["arguments"]["headers"][0][1] == "***"
    assert shown["arguments"]["shown"] == harmless
    assert job.args[0] == job.result == secrets


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("password='correct horse' user=ada", "password=*** user=ada"),
        ("Sent Authorization: Bearer abc to the host", "Sent Authorization: *** to the host"),
        ("{'password': 'a \\' b', 'max_tokens': 5}", "{'password': ***, 'max_tokens': 5}"),
        ('{"user":"ada","access_token":"abc"}', '{"user":"ada","access_token":***}'),
        ("url=https://a.test/?token=abc&page=1", "url=https://a.test/?token=***&page=1"),
        ("Bad token: it has expired", "Bad token: it has expired"),
    ],
)
async def test_a_named_secret_in_an_error_is_masked_whole(message, shown, caplog):
    @task
    async def call() -> None:
        raise ValueError(message)

    async with QueueTester() as queue:
        await call.enqueue()
        [job] = await queue.run_due()
    assert job.to_dict()["error"] == f"ValueError: {shown}"
    assert caplog.messages[-1].endswith(f"ValueError: {shown}")


def test_secret_names_must_be_names():
    for wrong in ([""], [7], None):
        with pytest.raises(ConfigurationError, match="secret_names must list names"):
            QueueConfig(secret_names=wrong)


async def test_a_client_gets_only_the_id_status_times_progress_and_result(url):
    @task(retries=1, retry_backoff=0)
    async def shaky(address: str) -> str:
        if not tried:
            tried.append(address)
            raise OSError(address)
        return "sent"

    @get("/handle")
    async def handle() -> TaskResult[str]:
        return await shaky.using(metadata={"tenant": "private"}).enqueue("private")

    @get("/records")
    async def records() -> list[QueuedTaskRecord]:
        return list(await plugin.service.list_jobs())

    tried, plugin = [], QueuePlugin(QueueConfig(queue_backend=url))
    app = Litestar([handle, records], plugins=[plugin], logging_config=None)
    async with AsyncTestClient(app) as client, QueueTester(app) as queue:
        new = (await client.get("/handle")).json()
        [*_, job] = await queue.run_due()
        [ended] = (await client.get("/records")).json()
    times = {"created_at", "scheduled_at", "started_at", "finished_at"}
    assert new.keys() == ended.keys() == {"id", "status", "progress", "result", *times}
    assert (new["status"], ended["status"], ended["result"]) == ("pending", "completed", "sent")
    assert "private" not in str([new, ended])
    assert job.to_dict()["arguments"] == {"address": "private"}


async def test_the_five_minute_start_shows_a_job_only_to_its_owner(tmp_path, monkeypatch):
    monkeypatch.setenv("LITESTAR_QUEUES_DATABASE_URL", "memory")
    page = (Path(__file__).parents[2] / "docs/index.md").read_text()
    (tmp_path / "five_minutes.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    async with AsyncTestClient(importlib.import_module("five_minutes").app) as client:
        address = f"/jobs/{(await client.post('/greetings?name=Ada')).json()['job']}"
        assert (await client.get(address)).status_code == 200
        client.cookies.clear()
        assert (await client.get(address, headers={"cookie": "visitor=stranger"})).status_code == 404
