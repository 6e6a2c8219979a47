"""The short form of `make soak`."""

import json
import subprocess
import sys

import pytest

from tests.conftest import skip_or_fail
from tests.support.postgres import postgres_available


@pytest.fixture
def soak(request):
    def run(options):
        command = [sys.executable, "-m", "tests.soak", "--json", "--time-limit=180", *options.split()]
        finished = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
        assert finished.stdout, finished.stderr
        return finished.returncode, json.loads(finished.stdout)

    return run


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_nothing_is_lost_under_every_kind_of_fault(soak, store):
    if store == "postgres" and not postgres_available():
        skip_or_fail("PostgreSQL's binaries are not installed")
    exit_code, report = soak(f"--store={store} --jobs=20000 --schedules=50 --seconds=10")
    assert (exit_code, report["violations"]) == (0, {}), report
    assert report["acknowledged"] >= 20_000
    assert report["occurrences"] >= report["schedules"] == 50
    assert len(report["faults"]) == {"sqlite": 8, "postgres": 11}[store]


def test_faults_planted_in_a_real_run_are_caught(soak):
    exit_code, report = soak("--sabotage --store=sqlite --jobs=2000 --schedules=100 --seconds=9")
    assert exit_code == 1
    planted = {"job lost", "job repeated", "cap exceeded", "slot doubled", "schedule dead", "memory grew"}
    assert report["violations"].keys() >= planted | {"order broken"}


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_workflows_end_and_write_once_under_faults(request, store):
    if store == "postgres" and not postgres_available():
        skip_or_fail("PostgreSQL's binaries are not installed")
    command = f"-m tests.soak.workflows --store={store} --workflows=160 --seconds=8 --time-limit=180".split()
    finished = subprocess.run([sys.executable, *command], cwd=request.config.rootpath, capture_output=True, text=True)
    assert finished.stdout, finished.stderr
    report = json.loads(finished.stdout)
    assert (report["violations"], report["workflows"]) == ({}, 160)
    assert report["faults"]
