"""The runner for benchmarks of ourselves alone.

A scenario is an async function that takes a `Bench` and yields `Figure`s. Each runs in a process of its own.
"""

import json
import resource
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass

import click
import uvloop

from benchmarks import options
from benchmarks.bench import Bench
from benchmarks.databases import STORES, open_store
from benchmarks.processes import MeasurementFailed, clean_up_on_sigterm, run_for_figures
from benchmarks.tables import describe_machine, markdown_table, median_and_spread, publish

TIMEOUT = 1800
SHORTEST_TIMEOUT = 180


@dataclass
class Figure:
    label: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None


def table(measurements):
    samples = {}
    for each in measurements:
        samples.setdefault((STORES[each["store"]], each["scenario"], each["label"]), []).append(each)
    rows = []
    for key, found in samples.items():
        values = [each["value"] for each in found]
        rows.append([*key, median_and_spread(values), found[0]["unit"], verdict(statistics.median(values), found[0])])
    return markdown_table(["Store", "Scenario", "Figure", "Value", "Unit", "Target"], rows)


def verdict(value, figure):
    if (least := figure["at_least"]) is not None:
        return f"at least {least:g}: {'met' if value >= least else 'MISSED'}"
    if (most := figure["at_most"]) is not None:
        return f"at most {most:g}: {'met' if value <= most else 'MISSED'}"
    return ""


def run_suite(suite, scenarios, offered_stores=tuple(STORES), **postgres_settings):
    """Run the command line of `python -m benchmarks.<suite>`."""
    by_name = {scenario.__name__: scenario for scenario in scenarios}
    listing = "\b\n" + "\n".join(f"{name}: {each.__doc__.splitlines()[0]}" for name, each in by_name.items())

    async def collect(name, bench):
        figures = [figure async for figure in by_name[name](bench)]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return [asdict(each) for each in (*figures, Figure("peak memory", peak, "MiB"))]

    def measure(name, databases, scale, memory_cap):
        with databases.fresh() as url:
            arguments = ["-m", f"benchmarks.{suite}", name, "--scale", str(scale), "--inside", url]
            arguments += ["--memory-cap", str(memory_cap)] if memory_cap else []
            return run_for_figures(sys.executable, arguments, max(TIMEOUT * scale, SHORTEST_TIMEOUT))

    @click.command(help=sys.modules["__main__"].__doc__, epilog=listing)
    @click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(by_name)))
    @options.several("-s", "--stores", choices=offered_stores, help="By default all.")
    @options.rounds(1)
    @options.scale
    @options.output
    @click.option("--memory-cap", type=click.IntRange(1), help="The most MiB of data that each process may take.")
    @click.option("--inside", hidden=True, help="Run one scenario in this process, on this database.")
    def main(names, stores, rounds, scale, output, memory_cap, inside):
        if inside:
            if memory_cap:
                resource.setrlimit(resource.RLIMIT_DATA, (memory_cap * 2**20,) * 2)
            click.echo(json.dumps(uvloop.run(collect(names[0], Bench(inside, scale)))))
            return
        clean_up_on_sigterm()
        measurements, failures = [], []
        with ExitStack() as stack:
            opened = [stack.enter_context(open_store(store, **postgres_settings)) for store in stores or offered_stores]
            machine = describe_machine(opened)
            for databases, name in [(each, name) for each in opened for name in names or by_name] * rounds:
                began = time.monotonic()
                try:
                    figures = measure(name, databases, scale, memory_cap)
                except MeasurementFailed as failure:
                    failures.append(f"{databases.store} {name}: {str(failure).splitlines()[-1]}")
                    click.echo(f"{databases.store} {name}: failed\n{failure}", err=True)
                    continue
                measurements += [{"store": databases.store, "scenario": name, **figure} for figure in figures]
                click.echo(f"{databases.store} {name}: {time.monotonic() - began:.0f} s", err=True)
        notes = [f"{rounds} round(s) at scale {scale:g}. {machine}.", *(f"**Failed**: {each}" for each in failures)]
        results = {"machine": machine, "scale": scale, "measurements": measurements, "failures": failures}
        publish(output, suite, results, "\n\n".join([table(measurements), *notes]) + "\n")
        sys.exit(bool(failures))

    main()
