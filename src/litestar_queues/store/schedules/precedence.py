"""Which version of the code decides a schedule's definition, or a task's options, while several run.

The version that was first stored later is the newer, and holds. An older one returns when no live process declares the
newer any more.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol, Self

from sqlalchemy import Text, case, func, select

from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, or_replacing, statement
from litestar_queues.store.db.tables import declarations
from litestar_queues.store.processes import registry

_VOTES_TO_RETURN = 3


class OverridePolicy(Enum):
    """What it takes for this code's version to replace a newer one."""

    NEVER = auto()
    UNOPPOSED = auto()
    """No live process declares the newer."""
    BY_VOTE = auto()
    """That, for several maintenance runs in a row. For deployments that scale to zero."""
    IMPOSED = auto()


class Contested(Protocol):
    rollback_votes: int


@dataclass
class Precedence:
    """This code's fingerprints by name, and what decides between them and the stored ones."""

    ours: Mapping[str, str]
    policy: OverridePolicy
    ages: dict[tuple[str, str], int]
    still_declared: set[tuple[str, str]]
    first_seen: set[str]
    """The names whose version had never been stored before."""

    @classmethod
    async def begin(cls, db: Connection, ours: Mapping[str, str], policy: OverridePolicy) -> Self:
        """Take the lock, and record this code's versions."""
        await lock(db)
        recorded = await record(db, policy is OverridePolicy.IMPOSED, rows=sorted(ours.items()))
        ages = {(name, fingerprint): age for name, fingerprint, age in await _select_ages(db, names=list(ours))}
        may_return = policy in (OverridePolicy.UNOPPOSED, OverridePolicy.BY_VOTE)
        still_declared = await registry.live_declarations(db) if may_return else set()
        return cls(ours, policy, ages, still_declared, set(recorded))

    def replaces(self, name: str, theirs: str, stored: Contested) -> bool:
        """Say whether this code's version replaces a different stored one. A vote is counted in ``stored``."""
        if self.ages[name, self.ours[name]] >= self.ages.get((name, theirs), 0):
            return True
        if (name, theirs) in self.still_declared:
            stored.rollback_votes = 0
            return False
        stored.rollback_votes += self.policy is OverridePolicy.BY_VOTE
        return self.policy is OverridePolicy.UNOPPOSED or stored.rollback_votes >= _VOTES_TO_RETURN


async def lock(db: Connection) -> None:
    """Keep out every other transaction that may change a declared schedule or a task's options."""
    await db.lock("declarations")


@statement(str)
def record(sql: Dialect, as_newest: bool, *, rows: list[tuple[str, str]]) -> Any:
    """Note that these pairs of name and fingerprint exist, so that whatever is stored later counts as newer."""
    given, other = sql.rows(task_name=Text, fingerprint=Text), declarations.alias("other")
    # Later than every other version, even one that was stored while the clock was ahead.
    after_others = func.max(other.c.first_stored) + constant(1)
    age = select(case((after_others > sql.now, after_others), else_=sql.now))
    age = age.where(in_namespace(other), other.c.task_name == given.c.task_name).correlate(given)
    insert = sql.insert_select(declarations, {**given.c, "first_stored": age.scalar_subquery()})
    insert = or_replacing(insert, "first_stored") if as_newest else insert.on_conflict_do_nothing()
    return insert.returning(declarations.c.task_name)


@statement()
def record_aliases(sql: Dialect, *, rows: list[tuple[str, str, str]]) -> Any:
    """Given a name and two fingerprints of one definition, make the first as old as the second."""
    given, known = sql.rows(task_name=Text, ours=Text, theirs=Text).c, declarations.alias("known")
    alias = {"task_name": given.task_name, "fingerprint": given.ours, "first_stored": known.c.first_stored}
    is_theirs = in_namespace(known), known.c.task_name == given.task_name, known.c.fingerprint == given.theirs
    return sql.insert_select(declarations, alias, *is_theirs).on_conflict_do_nothing()


@statement(tuple[str, str, int])
def _select_ages(sql: Dialect, *, names: list[str]) -> Any:
    known = declarations.c
    is_named = sql.among(known.task_name, sql.values(names))
    return select(known.task_name, known.fingerprint, known.first_stored).where(in_namespace(declarations), is_named)
