"""Presenting and saving figures."""

import json
import os
import platform
import sqlite3
import statistics
from pathlib import Path

from tabulate import tabulate

RESULTS = Path(__file__).parent / "results"


def number(value):
    """Three significant digits are more than these measurements repeat to."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def median_and_spread(samples):
    median = statistics.median(samples)
    spread = f" ±{(max(samples) - min(samples)) / 2 / abs(median):.0%}" if len(samples) > 1 and median else ""
    return number(median) + spread


def markdown_table(header, rows):
    return tabulate(rows, header, tablefmt="pipe", disable_numparse=True)


def describe_machine(databases):
    servers = [
        f"PostgreSQL {each.cluster.sql('SHOW server_version').split()[0]}"
        if each.store == "postgres"
        else f"SQLite {sqlite3.sqlite_version}"
        for each in databases
    ]
    return ", ".join([f"{os.cpu_count()} cores", f"{platform.system()} {platform.machine()}", *servers])


def publish(directory, name, results, markdown):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    (directory / f"{name}.md").write_text(markdown)
    print(markdown)
