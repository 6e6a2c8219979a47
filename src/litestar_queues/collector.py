"""Keeping Python's garbage collector out of our imports.

Their objects all stay, so it would find nothing. Yet they would bring on a full collection of the app, which takes as
long as the imports themselves.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
