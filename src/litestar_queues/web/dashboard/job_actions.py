"""Retrying or cancelling one job, or all that match. The question's form carries the jobs that it counted."""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any

import msgspec
from litestar import Response

from litestar_queues import validation
from litestar_queues.jobs.selections import Selection
from litestar_queues.web.dashboard import job_filter, jobs, wording
from litestar_queues.web.dashboard.context import Refusal, RequestContext

LARGEST_FORM = 1_000_000
_MOST_SELECTED = 100_000


async def confirm(context: RequestContext) -> Response[Any]:
    action, job = context.action(jobs.APPLIES_TO), await jobs.require(context)
    if job.status not in jobs.APPLIES_TO[action]:
        *others, last = jobs.APPLIES_TO[action]
        raise Refusal(409, f"Job {job.id} is {job.status}. You can {action} only a {', '.join(others)} or {last} job.")
    selection = Selection([job.id], await context.service.insights.now(), job.status)
    return context.render("confirm", action=action, job=job, selection=selection, packed=_pack(selection))


async def change(context: RequestContext) -> Response[Any]:
    return await _apply(context, f"/jobs/{validation.job_id(context.request.path_params['job_id'])}")


async def confirm_matching(context: RequestContext) -> Response[Any]:
    action, (query, match, mistakes) = context.action(jobs.APPLIES_TO), job_filter.read(context)
    if mistakes:
        raise Refusal(400, " ".join(mistakes.values()))
    validation.choice(query.get("status"), f"To {action} many jobs, status", map(str, jobs.APPLIES_TO[action]))
    selection = await context.service.select_jobs(limit=_MOST_SELECTED, **match)
    values = {"query": query, "labels": job_filter.LABELS, "selection": selection, "packed": _pack(selection)}
    return context.render("confirm", action=action, job=None, **values)


async def change_matching(context: RequestContext) -> Response[Any]:
    return await _apply(context, context.page("/jobs", **job_filter.read(context, "selection").query))


async def _apply(context: RequestContext, next_page: str) -> Response[Any]:
    action, service = context.action(jobs.APPLIES_TO), context.service
    selection = _unpack(context.field("selection"))
    changes = await (service.retry_selected if action == "retry" else service.cancel_selected)(selection)
    return context.redirect(next_page, action, wording.figures_of(changes))


def _pack(selection: Selection) -> str:
    """The gaps between ids are small and alike, so they compress to a few bits each."""
    gaps = [later - earlier for earlier, later in pairwise([0, *selection.ids])]
    return urlsafe_b64encode(zlib.compress(msgspec.json.encode((gaps, selection.made_at, selection.status)))).decode()


def _unpack(packed: str) -> Selection:
    try:
        text = zlib.decompressobj().decompress(urlsafe_b64decode(packed), 2 * LARGEST_FORM)
        gaps, made_at, status = msgspec.json.decode(text, type=tuple[list[int], datetime, str])
    except (ValueError, zlib.error, msgspec.DecodeError):
        raise Refusal(400, "This form does not say which jobs were confirmed. Go back, and ask again.") from None
    return Selection(list(map(validation.job_id, accumulate(gaps))), made_at, status)
