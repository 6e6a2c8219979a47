"""The list of jobs, one job, and retrying or cancelling one or all that match."""

from typing import Any

from litestar import Response

from litestar_queues import validation
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.states import JobStatus
from litestar_queues.web.dashboard import delays
from litestar_queues.web.dashboard.context import Refusal, RequestContext

_PAGE = 50
_FILTERS = ("status", "task_name", "queue", "schedule_name", "key", "error", "since", "until")
_APPLIES_TO = {"retry": ("failed", "cancelled", "expired"), "cancel": ("pending", "scheduled", "running")}
_ACTION_FOR = {status: action for action, statuses in _APPLIES_TO.items() for status in statuses}


async def show_list(visit: RequestContext) -> Response[Any]:
    (query, match), insights = _filter(visit, "before"), visit.service.insights
    page = await visit.service.list_jobs(limit=_PAGE, before=visit.field("before") or None, **match)
    counts = None
    if match.keys() <= {"status", "task_name", "queue"}:
        counts = await insights.count_by_status(task_name=match.get("task_name"), queue=match.get("queue"))
    shows_causes = page and match.get("status") == "failed" and "error" not in match and not visit.field("before")
    groups, more_failures = await insights.failure_groups(match) if shows_causes else ([], False)
    return visit.render(
        "jobs",
        page=page,
        query=query,
        statuses=list(JobStatus),
        counts=counts,
        names=await insights.names(),
        groups=groups,
        more_failures=more_failures,
        action=_ACTION_FOR.get(query.get("status", "")),
        now=await insights.now(),
    )


async def show(visit: RequestContext) -> Response[Any]:
    job = await _job(visit)
    return visit.render(
        "job",
        job=job,
        shown=job.to_dict(),
        delays=await delays.explain(visit.service, job.queue, job.schedule_name) if job.status == "pending" else [],
        action=_ACTION_FOR.get(job.status),
        now=await visit.service.insights.now(),
    )


async def confirm(visit: RequestContext) -> Response[Any]:
    action, job = visit.action(_APPLIES_TO), await _job(visit)
    if job.status not in _APPLIES_TO[action]:
        raise _too_late(job, action)
    return visit.render("confirm", action=action, job=job)


async def change(visit: RequestContext) -> Response[Any]:
    action, job = visit.action(_APPLIES_TO), await _job(visit)
    if action == "cancel" and await visit.service.cancel_job(job.id):
        return visit.redirect(f"/jobs/{job.id}", action, 1)
    if action == "retry" and (retried := await visit.service.retry_job(job.id)):
        return visit.redirect(f"/jobs/{retried.id}", action if retried.id == job.id else "key-taken", 1)
    raise _too_late(await _job(visit), action)


async def confirm_matching(visit: RequestContext) -> Response[Any]:
    action, query, match = _matching(visit)
    # Jobs that arrive while the operator reads were not part of the question.
    now = await visit.service.insights.now()
    count = await visit.service.insights.count(match)
    return visit.render("confirm", action=action, job=None, query=query, count=count, cutoff=now.isoformat())


async def change_matching(visit: RequestContext) -> Response[Any]:
    action, query, match = _matching(visit, "cutoff")
    cutoff = visit.time("cutoff")
    match["until"] = min(cutoff, match.get("until", cutoff))
    count = await (visit.service.retry_jobs if action == "retry" else visit.service.cancel_jobs)(**match)
    return visit.redirect(visit.page("/jobs", **query), action, count)


def _filter(visit: RequestContext, *other_fields: str) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the filter as it goes into a URL, and as the service takes it."""
    query = {name: text for name, text in visit.fields(*_FILTERS, *other_fields).items() if name in _FILTERS}
    if "status" in query or "error" in query:
        query["status"] = validation.choice(query.get("status", "failed"), "status", map(str, JobStatus))
    return query, {name: visit.time(name) if name in ("since", "until") else text for name, text in query.items()}


def _matching(visit: RequestContext, *other_fields: str) -> tuple[str, dict[str, str], dict[str, Any]]:
    action, (query, match) = visit.action(_APPLIES_TO), _filter(visit, *other_fields)
    validation.choice(query.get("status"), f"To {action} many jobs, status", _APPLIES_TO[action])
    return action, query, match


async def _job(visit: RequestContext) -> QueuedTaskRecord:
    job_id = validation.job_id(visit.request.path_params["job_id"])
    if job := await visit.service.get_job(job_id):
        return job
    raise Refusal(404, f"There is no job {job_id}. If there was, its record has been removed after its retention.")


def _too_late(job: QueuedTaskRecord, action: str) -> Refusal:
    *others, last = _APPLIES_TO[action]
    return Refusal(409, f"Job {job.id} is {job.status}. You can {action} only a {', '.join(others)} or {last} job.")
