"""Run the queue under faults, and check that no job is lost and no schedule stops or doubles."""

import argparse
import asyncio
import json
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.soak.checker import Checker
from tests.soak.harness import Soak
from tests.soak.journal import read_journals
from tests.soak.processes import preload

STORES = ("sqlite", "postgres")
_SHOWN = 5


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError("must be above 0")
        return value

    return number


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--store", type=str.lower, choices=(*STORES, "both"), default="both", help="where the queue lives")
    add("--seed", type=int, default=1, help="decides the faults and the mix of jobs")
    add("--jobs", type=positive(int), default=1_000_000, help="the fewest jobs to acknowledge on each store")
    add("--schedules", type=positive(int), default=200, help="how many schedules run beside them")
    add("--seconds", type=positive(float), default=60, help="how long jobs and faults keep coming")
    add("--lease", type=positive(float), default=3, help="the workers' lease; 10 makes all their timers the defaults")
    add("--time-limit", type=positive(float), default=600, help="fail a store that has not settled by then")
    add("--sabotage", action="store_true", help="plant faults in place of the chaos; the check must then fail")
    add("--json", action="store_true", help="print one JSON line for each store")
    return parser.parse_args()


def soak(store, options):
    directory, start = Path(tempfile.mkdtemp(prefix=f"litestar-queues-soak-{store}-")), time.monotonic()
    asyncio.run(Soak(store, directory, options).run())
    checker = Checker(read_journals(directory))
    violations = checker.violations()
    figures = {"store": store, "seed": options.seed, **checker.figures(), "seconds": round(time.monotonic() - start)}
    if violations and not options.sabotage:
        figures["journals and logs"] = str(directory)
    else:
        shutil.rmtree(directory)

    if options.json:
        print(json.dumps(figures | {"violations": {rule: each[:_SHOWN] for rule, each in violations.items()}}))
    else:
        print(*(f"{name:20}{value}" for name, value in figures.items()), sep="\n")
        for rule, details in violations.items():
            print(f"VIOLATED: {rule} ({len(details)})", *details[:_SHOWN], sep="\n    ")
        print("FAILED\n" if violations else "CLEAN\n", flush=True)
    return not violations


def main():
    options = parse()
    preload()
    # Ctrl-C stops every process and the database. So should SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    stores = STORES if options.store == "both" else [options.store]
    return sum(not soak(store, options) for store in stores) > 0


if __name__ == "__main__":
    sys.exit(main())
