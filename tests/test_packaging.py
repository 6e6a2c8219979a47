"""What is shipped works without the checkout."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.test_docs import ROOT, blocks

USE_THE_APP = """
from litestar.testing import TestClient
import litestar_queues
from app import app

print(litestar_queues.__file__)
with TestClient(app) as client:
    client.post("/users", json={"email": "ada@example.com"}).raise_for_status()
    service = app.plugins.get(litestar_queues.QueuePlugin).service.sync
    [job] = service.list_jobs(task_name="mail.welcome")
    assert service.wait_for_job(job.id).status == "completed"
    assert service.get_schedule("reports.nightly").next_run
"""


def build(target, project, into):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", target, "-d", into], cwd=project, check=True)
    [built] = into.iterdir()
    return built


def test_a_wheel_built_from_the_sdist_runs_the_readmes_example(tmp_path):
    with tarfile.open(build("sdist", ROOT, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    [source] = (tmp_path / "source").iterdir()
    installed = tmp_path / "installed"
    with zipfile.ZipFile(build("wheel", source, tmp_path / "wheel")) as wheel:
        wheel.extractall(installed)
    (tmp_path / "app.py").write_text(blocks(ROOT / "README.md", "python")[0])

    command, environment = [sys.executable, "-c", USE_THE_APP], os.environ | {"PYTHONPATH": str(installed)}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines() == [str(installed / "litestar_queues/__init__.py"), "Welcome, ada@example.com"]
    assert (tmp_path / "litestar-queues.db").exists()
    package = ROOT / "src/litestar_queues"
    files = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in files if not (installed / path.relative_to(package.parent)).exists()] == []


def test_the_manual_names_the_oldest_pydantic_that_is_tested():
    [tested] = re.findall(r'"pydantic>=(.*)"', (ROOT / "pyproject.toml").read_text())
    assert re.findall(r"pydantic (\S+) or later", (ROOT / "docs/tasks.md").read_text()) == [tested]


def test_an_app_does_not_wait_for_imports_that_only_some_calls_need():
    code = "import sys, litestar_queues; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "litestar_queues.plugin" in imported
    assert not {"alembic", "croniter", "dateutil", "holidays", "jinja2", "jwt", "pytimeparse2"} & set(imported)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_our_imports_bring_on_no_run_of_collections_and_leave_the_collector_as_it_was(is_enabled):
    code = f"""
import gc
gc.collect()
gc.enable() if {is_enabled} else gc.disable()
runs = []
gc.callbacks.append(lambda phase, _: runs.append(phase))
import litestar_queues
print(runs.count("stop"), gc.isenabled())
"""
    runs, state = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()
    assert (int(runs) < 10, state.decode()) == (True, str(is_enabled))
