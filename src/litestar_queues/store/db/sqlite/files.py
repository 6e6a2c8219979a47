"""Whether a path still names the SQLite files that are open. SQLite itself goes on writing to deleted ones."""

import os
from collections.abc import Iterable
from pathlib import Path

from litestar_queues.errors import StoreError

MAIN, WAL, SHM = PARTS = ("", "-wal", "-shm")


class SqliteFiles:
    """The three files of one database, as the first connection found them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = {part: f"{path}{part}" for part in PARTS}
        self.damage: str | None = None
        self._opened: dict[str, os.stat_result] = {}

    def find(self, part: str) -> os.stat_result | None:
        try:
            return os.stat(self.names[part])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def remember(self) -> None:
        self._opened = self._opened or {part: Path(name).stat() for part, name in self.names.items()}

    def check(self, parts: Iterable[str] = PARTS) -> list[os.stat_result]:
        """Return these files' status. Once any has been found deleted or replaced, always raise."""
        if self.damage:
            raise StoreError(self.damage)
        statuses = []
        for part in parts if self._opened else ():
            if not (found := self._find_ours(part)):
                gravest = next((each for each in PARTS if not self._find_ours(each)), part)
                raise self.damaged(gravest, "replaced" if self.find(gravest) else "deleted or moved")
            statuses.append(found)
        return statuses

    def damaged(self, part: str, how: str) -> StoreError:
        self.damage = self.damage or (
            f"The SQLite file {self.names[part]} was {how} while in use, so nothing more can be stored. Stop every "
            "process that uses it, and start them again. To restore a backup, put it in place while they are "
            f"stopped, and remove {self.path.name}{WAL} and {self.path.name}{SHM}."
        )
        return StoreError(self.damage)

    @property
    def is_wal_stranded(self) -> bool:
        """Whether the database and its WAL have been parted, and nobody has begun another WAL or index."""
        are_together = self._find_ours(MAIN) and self._find_ours(WAL)
        return not are_together and all(self._find_ours(part) or not self.find(part) for part in (WAL, SHM))

    def _find_ours(self, part: str) -> os.stat_result | None:
        found = self.find(part)
        return found if found and os.path.samestat(found, self._opened[part]) else None
