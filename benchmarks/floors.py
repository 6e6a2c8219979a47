"""Where a target is out of reach: ourselves beside the least that the database itself needs for that workload."""

import statistics

from benchmarks import workloads
from benchmarks.scenarios import Figure, run_suite
from benchmarks.targets import WORKLOADS

TURNS = 5


async def floor(bench):
    """A beside a bare INSERT on PostgreSQL, and E beside two bare commits on SQLite."""
    letter, bare, unit = ("A", "bare_postgres", "jobs/s") if bench.on_postgres else ("E", "bare_sqlite", "ms")
    workload, samples = WORKLOADS[letter], {"ours": [], bare: []}
    for adapter in list(samples) * TURNS:
        trial = workloads.Trial(adapter, (await bench.another()).url, {}, bench.scaled(workload.jobs))
        figures = await workloads.figures_of(await trial.spawn(getattr(workloads, workload.function)))
        samples[adapter].append(figures[workload.figures[0]])
    for adapter, values in samples.items():
        yield Figure(f"{letter} {workload.figures[0]}, {adapter}", statistics.median(values), unit)


if __name__ == "__main__":
    run_suite("floors", [floor])
