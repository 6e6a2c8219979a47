"""Where an app keeps its own files, whichever folder its command was run from."""

import sys
from itertools import pairwise
from pathlib import Path


def file_of_app(name: str) -> Path:
    """Return the place of a file: beside the nearest ``pyproject.toml``, or else in the app's folder.

    The app's folder is the ``--app-dir`` of ``litestar`` or ``uvicorn``, and otherwise the working directory. The
    option is read from ``sys.argv``, which is all that reaches a server's child processes.
    """
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--app-dir=") else [word])]
    folders = [Path(value).resolve() for option, value in pairwise(words) if option == "--app-dir"][-1:]
    places = [_project_of(folder) / name for folder in (*folders, Path.cwd())]
    # A store that is in use in the working directory is not left behind for a new, empty one.
    return next((each for each in places if each.exists()), places[0])


def _project_of(folder: Path) -> Path:
    return next((each for each in (folder, *folder.parents) if (each / "pyproject.toml").is_file()), folder)
