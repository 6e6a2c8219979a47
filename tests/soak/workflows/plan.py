"""What each workflow does, by its number, and what the ledger must therefore hold. It imports nothing of the queue."""

from collections import Counter, defaultdict

KINDS = ("steps", "branches", "sleep", "signal", "timeout", "children", "failure", "cancel")
CHILDREN = 3
_ENDINGS = {"failure": "failed", "cancel": "cancelled"}
_WRITES = {
    "steps": ["a", "b", "flaky"],
    "branches": ["left", "right", "after left", "after right"],
    "children": [f"child {each}" for each in range(CHILDREN)],
    "failure": ["a", "undo a", "undo first"],
    "cancel": ["undo first"],
}


def kind_of(number):
    return KINDS[number % len(KINDS)]


def violations(statuses, ledger):
    """Compare the status of each workflow, and the ledger's pairs of number and entry in order, with the plan."""
    written, found = defaultdict(list), defaultdict(list)
    for number, entry in ledger:
        written[number].append(entry)
    for number, status in statuses.items():
        kind, entries = kind_of(number), written[number]
        if status != _ENDINGS.get(kind, "completed"):
            found["wrong ending"].append(f"workflow {number} ({kind}) is {status}")
        expected = Counter(["first", *_WRITES.get(kind, ()), *(() if kind in _ENDINGS else ["last"])])
        expected["added"] = int("added" in entries)  # Only some versions of the code have this step.
        for rule, wrong in (
            ("write lost", expected - Counter(entries)),
            ("write repeated", Counter(entries) - expected),
        ):
            if wrong:
                found[rule].append(f"workflow {number} ({kind}): {', '.join(wrong)}")
        if kind == "failure" and [each for each in entries if each.startswith("undo")] == ["undo first", "undo a"]:
            found["undos out of order"].append(f"workflow {number}")
    return dict(found)
