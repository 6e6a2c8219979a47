"""What travels to the endpoints and to a Cloud Run Job.

A signature does not cover the path, so neither body is valid at the other's route.
"""

from msgspec import Struct

RUN_PATH = "/_queues/run"
MAINTENANCE_PATH = "/_queues/maintenance"
JOB_ID_VARIABLE = "LITESTAR_QUEUES_JOB_ID"


class RunMessage(Struct, forbid_unknown_fields=True):
    job_id: int | str


class MaintenanceMessage(Struct, forbid_unknown_fields=True, omit_defaults=True):
    phases: list[str] | None = None
    chained: bool = False
    """Set on the calls that maintenance arms for itself."""
