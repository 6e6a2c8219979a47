"""The settings of the dashboard."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from litestar.types import Guard

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief


@dataclass(kw_only=True)
class DashboardConfig:
    """Mounts the dashboard. It needs the ``dashboard`` extra.

    Attributes:
        guards: Litestar guards that decide who may use it. The app's own guards and authentication apply as well.
        public: Lets it start with no guards, open to everyone who can reach the app.
        read_only: Leaves out everything that would change a job, a queue or a schedule.
        path: Where it is mounted.
    """

    guards: Sequence[Guard] = ()
    public: bool = False
    read_only: bool = False
    path: str = "/queues"

    def __post_init__(self) -> None:
        self.guards = validation.functions(self.guards, "guards", "Litestar guards")
        validation.kinds(self, public=bool, read_only=bool)
        if not self.guards and not self.public:
            raise ConfigurationError(
                "The dashboard shows jobs' arguments and can change them, so it needs guards=[...]. "
                "To open it to everyone who can reach the app, say DashboardConfig(public=True)."
            )
        if self.guards and self.public:
            raise ConfigurationError("A dashboard with guards is not public. Leave out guards= or public=True.")
        if not isinstance(self.path, str) or not re.fullmatch(r"/|/?([\w~-][\w.~-]*(/|$))+", self.path.strip(), re.A):
            raise ConfigurationError(f"path must be a plain URL path such as '/queues', not {brief(self.path)}.")
        self.path = "/" + self.path.strip().strip("/")


def check_dashboards(given: object) -> list[DashboardConfig]:
    """Return the setting ``dashboard`` as a list."""
    listed: list[Any] = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if wrong := [type(each).__name__ for each in listed if not isinstance(each, DashboardConfig)]:
        raise ConfigurationError(f"dashboard must be of type DashboardConfig, or a list of them, not {wrong[0]}.")
    if len({each.path for each in listed}) < len(listed):
        raise ConfigurationError("Two dashboards have the same path. Give each its own path=.")
    return listed
