"""Jobs that were picked for a change, and what came of it."""

from datetime import datetime
from typing import NamedTuple

import msgspec

from litestar_queues.formatting import plural


class Selection(NamedTuple):
    """The jobs that matched a filter at one moment, newest first.

    Attributes:
        status: The status that the filter asked for, if it did.
        is_whole: ``False`` if older matches may have been left out.
    """

    ids: list[int]
    made_at: datetime
    status: str | None = None
    is_whole: bool = True


class Changes(msgspec.Struct, kw_only=True):
    """What a cancel or a retry did to a selection.

    Attributes:
        changed: Jobs that it cancelled, or queued again.
        stopping: Running jobs that it told to stop, and which have not yet.
        already: Jobs to which another request had done the same since the selection was made.
        started: Queued jobs that had started since then, and were left to run.
        ended: Jobs that ended by themselves before the cancel reached them.
        key_taken: Jobs that were not retried, because an active job has their key.
        outdated: Jobs that were not retried, because another has taken their place, or their workflow has gone on.
        left_to_parent: Children whose workflow was retried too, and runs them again if it needs them.
        gone: Jobs whose records had been removed.
    """

    changed: int = 0
    stopping: int = 0
    already: int = 0
    started: int = 0
    ended: int = 0
    key_taken: int = 0
    outdated: int = 0
    left_to_parent: int = 0
    gone: int = 0

    def describe(self, done: str) -> str:
        """Say it in words. ``done`` is "cancelled" or "retried"."""
        sentences = {
            "changed": f"{done.capitalize()} {{}}.",
            "stopping": "Told {} to stop, still running for now.",
            "already": f"{{}} had already been {done}.",
            "started": "Skipped {} that had started meanwhile.",
            "ended": "Skipped {} that had ended meanwhile.",
            "key_taken": "Skipped {} whose key an active job holds.",
            "outdated": "Skipped {} that a later run has made out of date.",
            "left_to_parent": "Left {} for a retried parent to run again.",
            "gone": "Skipped {} that retention had removed.",
        }
        said = [text.format(plural(count, "job")) for name, text in sentences.items() if (count := getattr(self, name))]
        return " ".join(said) or f"{done.capitalize()} 0 jobs."
