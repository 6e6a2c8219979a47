"""What each workload is, and the ratio to the best peer that we aim for."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    title: str
    function: str  # Its name in workloads.py.
    jobs: int
    figures: tuple[str, ...]
    targets: dict[str, float]  # By store.
    # Where a target is set against one peer rather than the best: by store, each peer's ratio.
    rivals: dict[str, dict[str, float]] = field(default_factory=dict)


WORKLOADS = {
    "A": Workload(
        "One enqueue at a time",
        "enqueue_serially",
        2_000,
        ("rate",),
        {"postgres": 1.5},
        rivals={"sqlite": {"huey": 0.6, "namesake": 2}},
    ),
    "B": Workload(
        "Enqueue from 100 coroutines", "enqueue_concurrently", 20_000, ("rate",), {"postgres": 15, "sqlite": 10}
    ),
    "C": Workload("Bulk enqueue", "enqueue_in_bulk", 20_000, ("rate",), {"postgres": 2.5, "sqlite": 3}),
    "D": Workload("Drain to stored endings", "drain", 20_000, ("rate",), {"postgres": 2, "sqlite": 8}),
    "E": Workload("Enqueue to start elsewhere", "start_latency", 200, ("p50", "p99"), {"postgres": 1.5, "sqlite": 2}),
    "F": Workload("Lateness of schedules due at once", "schedule_lateness", 1_000, ("p99",), {"postgres": 5}),
    "G": Workload("Start-up with unchanged schedules", "restart_with_schedules", 1_000, ("time",), {"postgres": 2}),
}


def has_target(letter, store):
    return store in WORKLOADS[letter].targets | WORKLOADS[letter].rivals
