"""Which stored entry a call stands for.

A call is known by its kind, name and arguments. Among entries that agree in those, it takes the one that followed the
same entry as it does, so that branches of a ``gather`` keep their own, however they are timed.
"""

from collections import defaultdict
from collections.abc import Iterable

from litestar_queues.jobs.journal import Entry


class Replay:
    """The stored entries that this attempt has not reached yet."""

    def __init__(self, stored: Iterable[Entry]) -> None:
        self._by_number = {entry.number: entry for entry in stored}
        self._by_name: defaultdict[tuple[str, str], dict[int, Entry]] = defaultdict(dict)
        self._by_place: defaultdict[tuple[str, str, str, int], list[Entry]] = defaultdict(list)
        self._passed = {0}
        for entry in reversed(self._by_number.values()):
            self._by_name[entry.kind, entry.name][entry.number] = entry
            self._by_place[entry.kind, entry.name, entry.arguments, entry.follows].append(entry)

    def take_exact(self, kind: str, name: str, arguments: str, follows: int) -> Entry | None:
        """Return the oldest entry that agrees in everything, and count it as reached."""
        alike = self._by_place.get((kind, name, arguments, follows))
        while alike:
            if self._by_name[kind, name].pop((entry := alike.pop()).number, None):
                self._pass(entry)
                return entry
        return None

    def take(self, entry: Entry) -> bool:
        """Count an entry as reached. Return ``False`` if it already was."""
        self._pass(entry)
        return self._by_name[entry.kind, entry.name].pop(entry.number, None) is not None

    def unreached(self, kind: str, name: str) -> Iterable[Entry]:
        """Return entries by name, oldest first."""
        return reversed(self._by_name[kind, name].values())

    def has_unreached(self, kind: str, name: str) -> bool:
        return bool(self._by_name.get((kind, name)))

    def is_ahead(self, entry: Entry) -> bool:
        """Whether the replay should still come to an entry. If it has reached a later one, the code has dropped it."""
        return entry.number not in self._passed and not entry.is_outdated

    def _pass(self, reached: Entry) -> None:
        number = reached.follows
        while number not in self._passed:
            self._passed.add(number)
            number = earlier.follows if (earlier := self._by_number.get(number)) else 0
