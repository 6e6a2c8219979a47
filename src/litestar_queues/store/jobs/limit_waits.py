"""Whether a limit holds a job, as far as the store can tell without knowing the limit."""

from sqlalchemy import ColumnElement, and_, case, func, or_, select

from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.db.statements import constant, in_namespace
from litestar_queues.store.db.tables import jobs, rate_windows
from litestar_queues.store.jobs.job_rows import finds_any, has_status


def rate_frees_at() -> ColumnElement[int]:
    """When the spent rate that holds a job has room again."""
    window = rate_windows.c
    is_its_own = and_(
        in_namespace(rate_windows), window.task_name == jobs.c.limit_key, window.kind == constant("starts")
    )
    return select(func.min(window.frees_at)).where(is_its_own).scalar_subquery()


def status_under_limit() -> ColumnElement[str]:
    """A job's status. One that was promoted only to be checked again, as maintenance does, counts as still blocked."""
    other = jobs.alias("other")
    ahead = select(other.c.id).where(has_status("running", other), other.c.limit_key == jobs.c.limit_key)
    is_promoted = and_(jobs.c.status == constant("pending"), jobs.c.limit_key.is_not(None))
    is_held = and_(is_promoted, or_(finds_any(ahead), rate_frees_at().is_not(None)))
    return case((is_held, constant(BLOCKED)), else_=jobs.c.status)
