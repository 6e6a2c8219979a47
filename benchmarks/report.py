"""Measurements as a Markdown table and a chart."""

import statistics
from dataclasses import dataclass

from benchmarks.contenders import CONTENDERS
from benchmarks.databases import STORES
from benchmarks.tables import markdown_table, median_and_spread, number
from benchmarks.targets import WORKLOADS

UNITS = {"rate": "jobs/s", "p50": "p50 ms", "p99": "p99 ms", "time": "ms"}


@dataclass
class Row:
    """One figure of one workload on one store: its samples and job counts, by contender."""

    store: str
    letter: str
    figure: str
    samples: dict[str, list[float]]
    jobs: dict[str, int]

    @property
    def workload(self):
        return WORKLOADS[self.letter]

    def ratio(self, name, other):
        """How many times faster the first contender is."""
        ratio = statistics.median(self.samples[name]) / statistics.median(self.samples[other])
        return ratio if self.figure == "rate" else 1 / ratio

    def comparisons(self):
        """Return the target for each peer that we are held against."""
        if rivals := self.workload.rivals.get(self.store):
            return {name: target for name, target in rivals.items() if name in self.samples}
        peers = [name for name in self.samples if CONTENDERS[name].is_peer]
        best = max(peers, key=lambda name: self.ratio(name, peers[0]), default=None)
        return {best: self.workload.targets.get(self.store)} if best else {}

    def cell(self, name):
        if name not in self.samples:
            return "-"
        fewer = f" of {self.jobs[name]:,}" if self.jobs[name] != self.workload.jobs else ""
        return median_and_spread(self.samples[name]) + fewer

    def verdict(self, name):
        if name not in self.samples:
            return "-"
        ratios = [(self.ratio(name, peer), target) for peer, target in self.comparisons().items()]
        return "; ".join(f"{number(ratio)}x{' (short)' if ratio < (target or 0) else ''}" for ratio, target in ratios)

    def goal(self):
        goals = self.comparisons().items()
        return "; ".join(f"{f'{target:g}x' if target else 'none;'} {CONTENDERS[peer].label}" for peer, target in goals)


def rows_of(measurements, store):
    for letter, workload in WORKLOADS.items():
        found = [each for each in measurements if (each["store"], each["workload"]) == (store, letter)]
        for figure in workload.figures if found else ():
            samples = {}
            for each in found:
                samples.setdefault(each["contender"], []).append(each["figures"][figure])
            yield Row(store, letter, figure, samples, {each["contender"]: each["jobs"] for each in found})


def store_table(store, rows):
    names = [name for name in CONTENDERS if any(name in row.samples for row in rows)]
    compared = any(row.comparisons() for row in rows)
    ours = [name for name in names if compared and not CONTENDERS[name].is_peer]
    header = [STORES[store], *(CONTENDERS[name].label for name in names), *(f"Ratio, {name}" for name in ours)]
    body = [
        [
            f"{row.letter}. {row.workload.title} ({row.workload.jobs:,}), {UNITS[row.figure]}",
            *map(row.cell, names),
            *map(row.verdict, ours),
            *([row.goal()] if ours else []),
        ]
        for row in rows
    ]
    return markdown_table(header + (["Target"] if ours else []), body)


def markdown(results):
    by_store = {store: list(rows_of(results["measurements"], store)) for store in STORES}
    tables = [store_table(store, rows) for store, rows in by_store.items() if rows]
    notes = [
        f"Medians of {results['rounds']} interleaved round(s), ± half their range. {results['machine']}.",
        '"of N": measured on N jobs, because that contender would take too long over the full number.',
        "Real payloads: a Struct and a nested dataclass, about 330 bytes of JSON. The peers use msgspec for them.",
        "A ratio is how many times faster we are than the peer under Target: the best one, but for A on SQLite.",
        *(
            f"**{CONTENDERS[name].label}**: {versions}. {CONTENDERS[name].note}".strip()
            for name, versions in results["versions"].items()
        ),
        *(f"**Left out**: {name}, because {reason}." for name, reason in results["left_out"].items()),
        *(f"**Failed**: {failure}" for failure in results["failures"]),
    ]
    return "\n\n".join([*tables, "\n".join(f"- {note}" for note in notes)]) + "\n"


def draw_chart(results, path):
    """Draw our ratios beside their targets. Return whether there was any to draw."""
    ours = [name for name in ("default", "tuned") if name in results["versions"]]  # These run every workload.
    groups = {
        f"{STORES[store]} {row.letter}: {row.workload.title}, {UNITS[row.figure]} (v. {CONTENDERS[peer].label})": [
            *(row.ratio(name, peer) for name in ours),
            target,
        ]
        for store in STORES
        for row in rows_of(results["measurements"], store)
        for peer, target in row.comparisons().items()
        if target and ours and row.samples.keys() >= set(ours)
    }
    if not groups:
        return False
    from matplotlib.figure import Figure  # Slow to import, and a run without peers draws nothing.

    figure = Figure(figsize=(11, 1.2 + 0.55 * len(groups)), layout="constrained")
    axes = figure.subplots()
    labels = [*(CONTENDERS[name].label for name in ours), "target"]
    series = dict(zip(labels, zip(*groups.values(), strict=True), strict=True))
    colors = [*["#7fb2e5", "#1f5fa8"][-len(ours) :], "#c8c8c8"]
    bars = axes.grouped_bar(series, tick_labels=list(groups), orientation="horizontal", colors=colors)
    for container in bars.bar_containers:
        axes.bar_label(container, fmt="{:.1f}x", padding=2, fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.margins(x=0.08)
    axes.set(xlabel="Times the peer's speed (the line marks a tie)", yinverted=True)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})
    return True
