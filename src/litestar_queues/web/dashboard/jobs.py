"""The list of jobs, one job, and retrying or cancelling one or all that match."""

from typing import Any

from litestar import Response

from litestar_queues import validation
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.states import ACTIVE, RETRIABLE, JobStatus
from litestar_queues.web.dashboard import delays
from litestar_queues.web.dashboard.context import Refusal, RequestContext

_PAGE = 50
_FILTERS = ("status", "task_name", "queue", "schedule_name", "key", "error", "since", "until")
_APPLIES_TO = {"retry": RETRIABLE, "cancel": ACTIVE}
_ACTION_FOR = {str(status): action for action, statuses in _APPLIES_TO.items() for status in statuses}


async def show_list(context: RequestContext) -> Response[Any]:
    (query, match), insights = _filter(context, "before"), context.service.insights
    page = await context.service.list_jobs(limit=_PAGE, before=context.field("before") or None, **match)
    counts = None
    if match.keys() <= {"status", "task_name", "queue"}:
        counts = await insights.count_by_status(task_name=match.get("task_name"), queue=match.get("queue"))
    shows_causes = page and match.get("status") == "failed" and "error" not in match and not context.field("before")
    groups, more_failures = await insights.failure_groups(match) if shows_causes else ([], False)
    return context.render(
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


async def show(context: RequestContext) -> Response[Any]:
    job = await _job(context)
    return context.render(
        "job",
        job=job,
        shown=job.to_dict(),
        delays=await delays.explain(context.service, job.queue, job.schedule_name) if job.status == "pending" else [],
        action=_ACTION_FOR.get(job.status),
        now=await context.service.insights.now(),
    )


async def confirm(context: RequestContext) -> Response[Any]:
    action, job = context.action(_APPLIES_TO), await _job(context)
    if job.status not in _APPLIES_TO[action]:
        raise _too_late(job, action)
    return context.render("confirm", action=action, job=job)


async def change(context: RequestContext) -> Response[Any]:
    action, job = context.action(_APPLIES_TO), await _job(context)
    if action == "cancel" and await context.service.cancel_job(job.id):
        return context.redirect(f"/jobs/{job.id}", action, 1)
    if action == "retry" and (retried := await context.service.retry_job(job.id)):
        return context.redirect(f"/jobs/{retried.id}", action if retried.id == job.id else "key-taken", 1)
    raise _too_late(await _job(context), action)


async def confirm_matching(context: RequestContext) -> Response[Any]:
    action, query, match = _matching(context)
    # Jobs that arrive while the operator reads were not part of the question.
    now = await context.service.insights.now()
    count = await context.service.insights.count(match)
    return context.render("confirm", action=action, job=None, query=query, count=count, cutoff=now.isoformat())


async def change_matching(context: RequestContext) -> Response[Any]:
    action, query, match = _matching(context, "cutoff")
    cutoff = context.time("cutoff")
    match["until"] = min(cutoff, match.get("until", cutoff))
    count = await (context.service.retry_jobs if action == "retry" else context.service.cancel_jobs)(**match)
    return context.redirect(context.page("/jobs", **query), action, count)


def _filter(context: RequestContext, *other_fields: str) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the filter as it goes into a URL, and as the service takes it."""
    query = {name: text for name, text in context.fields(*_FILTERS, *other_fields).items() if name in _FILTERS}
    if "status" in query or "error" in query:
        query["status"] = validation.choice(query.get("status", "failed"), "status", map(str, JobStatus))
    return query, {name: context.time(name) if name in ("since", "until") else text for name, text in query.items()}


def _matching(context: RequestContext, *other_fields: str) -> tuple[str, dict[str, str], dict[str, Any]]:
    action, (query, match) = context.action(_APPLIES_TO), _filter(context, *other_fields)
    validation.choice(query.get("status"), f"To {action} many jobs, status", map(str, _APPLIES_TO[action]))
    return action, query, match


async def _job(context: RequestContext) -> QueuedTaskRecord:
    job_id = validation.job_id(context.request.path_params["job_id"])
    if job := await context.service.get_job(job_id):
        return job
    raise Refusal(404, f"There is no job {job_id}. If there was, its record has been removed after its retention.")


def _too_late(job: QueuedTaskRecord, action: str) -> Refusal:
    *others, last = _APPLIES_TO[action]
    return Refusal(409, f"Job {job.id} is {job.status}. You can {action} only a {', '.join(others)} or {last} job.")
