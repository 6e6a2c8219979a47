"""Run the tests on the Python that runs this script, in an environment of their own. Other arguments go to pytest."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RUNTIME_EXTRAS = ("dashboard", "gcp", "holidays", "otel", "prometheus")


def lowest_versions():
    """Pin what users install to the least that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name in RUNTIME_EXTRAS for each in project["optional-dependencies"][name]]
    extras += [each for each in project["optional-dependencies"]["dev"] if each.startswith("pydantic")]
    return [re.sub(r">=([^,]+).*", r"==\1", each) for each in (*project["dependencies"], *extras)]


def install_packages(folder, pins):
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    run(folder / "bin" / "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", ".[dev]", *pins)


def install_newest(package, folder):
    action = "update" if folder.exists() else "create"
    run("micromamba", action, "--quiet", "--yes", "--prefix", folder, "-c", "conda-forge", package)


def run(*command):
    if code := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(code)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--lowest", action="store_true", help="use the lowest declared dependencies")
    parser.add_argument("--newest-postgres", action="store_true", help="use conda-forge's newest PostgreSQL")
    parser.add_argument("--newest-sqlite", action="store_true", help="use conda-forge's newest SQLite, on Linux")
    # Not in the checkout: under root the server runs as nobody, who may not be let into it.
    default = Path(tempfile.gettempdir(), f"litestar-queues-matrix-{os.getuid()}")
    parser.add_argument("--folder", type=Path, default=default, help=f"where environments are kept ({default})")
    options, for_pytest = parser.parse_known_args()

    folder = options.folder.resolve()
    environment = folder / f"{sys.version_info.major}.{sys.version_info.minor}{'-lowest' * options.lowest}"
    install_packages(environment, lowest_versions() if options.lowest else [])
    if options.newest_postgres:
        install_newest("postgresql", folder / "servers")
        run(folder / "servers" / "bin" / "postgres", "--version")
        os.environ["PATH"] = f"{folder / 'servers' / 'bin'}{os.pathsep}{os.environ['PATH']}"
    if options.newest_sqlite:
        install_newest("libsqlite", folder / "sqlite")
        os.environ["LD_PRELOAD"] = str(folder / "sqlite" / "lib" / "libsqlite3.so.0")
        run(environment / "bin" / "python", "-c", "import sqlite3; print('SQLite', sqlite3.sqlite_version)")
    run(environment / "bin" / "python", "-m", "pytest", "-n", "6", "--dist", "worksteal", *for_pytest)


if __name__ == "__main__":
    main()
