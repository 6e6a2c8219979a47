"""The check of the workflows' soak can fail."""

import pytest

from tests.soak.workflows.plan import KINDS, violations

FAILURE = KINDS.index("failure")


@pytest.mark.parametrize(
    ("status", "entries", "rules"),
    [
        ("failed", "first, added, a, undo a, undo first", []),
        ("waiting", "first, a, undo a, undo first", ["wrong ending"]),
        ("failed", "first, a, undo a", ["write lost"]),
        ("failed", "first, a, a, undo a, undo first", ["write repeated"]),
        ("failed", "first, added, added, a, undo a, undo first", ["write repeated"]),
        ("failed", "first, a, undo first, undo a", ["undos out of order"]),
    ],
)
def test_each_fault_breaks_its_rule(status, entries, rules):
    assert list(violations({FAILURE: status}, [(FAILURE, each) for each in entries.split(", ")])) == rules
