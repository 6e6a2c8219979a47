"""A workflow's journal, which has an entry for each step, wait and call of children that it has begun."""

from datetime import datetime
from typing import Literal, NamedTuple, TypeAlias

import msgspec

EntryKind: TypeAlias = Literal["step", "sleep", "receive", "call"]
EntryState: TypeAlias = Literal["open", "completed", "failed", "void", "undone"]
"""A ``failed`` entry raises again on a replay. One whose error failed the attempt is ``void``, and is tried afresh."""
UndoState: TypeAlias = Literal["due", "running", "failed"]

MAX_ENTRIES = 50_000
MAX_CHILDREN = 250_000
MAX_DEPTH = 50
MAX_UNREAD_SIGNALS = 10_000


class Entry(msgspec.Struct, gc=False):
    """An entry's columns, with times in microseconds and JSON as text."""

    number: int
    kind: EntryKind
    name: str
    arguments: str
    """A step's payload, a sleep's length or end, or a digest of the children's payloads."""
    follows: int
    """The number of the entry that came before it in its own branch of the workflow, or 0."""
    state: EntryState = "open"
    result: str | None = None
    is_outdated: bool | None = None
    """An undo or a retry has since changed what it was built on, so a replay need not reach it."""
    undo_state: UndoState | None = None
    error: str | None = None
    tries: int = 0
    due_at: int | None = None
    started_at: int | None = None
    finished_at: int | None = None
    undo: str | None = None
    """The template of the job that undoes it."""
    children: int | None = None
    children_ended: int | None = None


class Wait(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that a workflow waits for.

    Attributes:
        kind: A ``sleep``, a ``signal``, its ``children``, the ``retry`` of a step, or the ``undo`` of its last failure.
        name: That of the signal, of the children's task, or of the step.
        until: When the wait is over at the latest.
        step: Its number in the job's steps.
        expects: The type of the signal, where that is ``bool``, ``int``, ``float`` or ``str``.
    """

    kind: Literal["sleep", "signal", "children", "retry", "undo"]
    name: str | None = None
    until: datetime | None = None
    step: int = 0
    expects: str | None = None

    def __str__(self) -> str:
        return {
            "sleep": "the end of a sleep",
            "signal": f"the signal {self.name!r}",
            "children": f"its children of {self.name!r}",
            "retry": f"a retry of the step {self.name!r}",
            "undo": "its steps to be undone",
        }[self.kind]


FOR_UNDOS = msgspec.json.encode([Wait("undo")]).decode()
"""The stored waits of a retried job whose undos have not ended. It has not begun again."""


class Lineage(NamedTuple):
    """Where children stand in their tree."""

    parent_id: int
    parent_step: int
    root_id: int
