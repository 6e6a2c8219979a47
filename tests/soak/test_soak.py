"""The short form of `make soak`."""

import json
import subprocess
import sys

import pytest

from tests.conftest import skip_or_fail
from tests.support.postgres import postgres_available
from tests.support.release import NO_RELEASE

# A soak gives up by itself, and must have time to say why.
pytestmark = pytest.mark.timeout(480)


@pytest.fixture
def soak(request):
    def run(options):
        command = [sys.executable, "-m", "tests.soak", "--json", "--time-limit=300", *options.split()]
        finished = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
        if NO_RELEASE in finished.stderr:
            pytest.skip(NO_RELEASE)
        assert finished.stdout, finished.stderr
        return finished.returncode, json.loads(finished.stdout)

    return run


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_nothing_is_lost_under_every_kind_of_fault(soak, store):
    if store == "postgres" and not postgres_available():
        skip_or_fail("PostgreSQL's binaries are not installed")
    exit_code, report = soak(f"--store={store} --jobs=20000 --workflows=160 --schedules=50 --seconds=12")
    assert (exit_code, report["violations"]) == (0, {}), json.dumps(report, indent=2)
    assert report["acknowledged"] >= 20_000
    assert report["occurrences"] >= report["schedules"] == 50
    assert report["workflows"] >= 160
    assert not [
        each for each in ("runs by the release", "runs in children", "payments", "calendars") if not report[each]
    ]
    assert len(report["faults"]) == {"sqlite": 9, "postgres": 12}[store]


def test_faults_planted_in_a_real_run_are_caught(soak):
    exit_code, report = soak("--sabotage --store=sqlite --jobs=2000 --workflows=32 --schedules=100 --seconds=9")
    assert exit_code == 1
    planted = {"job lost", "job repeated", "cap exceeded", "slot doubled", "schedule dead", "memory grew"}
    planted |= {"order broken", "write lost", "write repeated", "wrong ending", "slot invented", "runs miscounted"}
    assert report["violations"].keys() >= planted
