"""The routes of the schedule pages: those that read, those that lead to a change, and those that make one."""

from functools import partial
from importlib.resources import files
from typing import Any

from litestar import Response

from litestar_queues.web.dashboard import schedule_forms, schedules
from litestar_queues.web.dashboard.context import RequestContext


async def _asset(name: str, media_type: str, context: RequestContext) -> Response[Any]:
    headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "private, max-age=31536000, immutable"}
    return Response((files(__package__) / "assets" / name).read_bytes(), media_type=media_type, headers=headers)


PAGES: dict[str, Any] = {
    "/schedules": schedules.show_list,
    "/schedule": schedules.show,
    "/assets/schedules.css": partial(_asset, "schedules.css", "text/css"),
    "/assets/schedules.js": partial(_asset, "schedules.js", "text/javascript"),
}
FORMS = {
    "/schedule/new": schedule_forms.show_new,
    "/schedule/edit": schedule_forms.show_edit,
    "/schedule/delete": schedule_forms.confirm_delete,
}
ACTIONS = {
    "/schedule/new": schedule_forms.create,
    "/schedule/edit": schedule_forms.edit,
    "/schedule/delete": schedule_forms.delete,
    "/schedule/{action:str}": schedules.change,
}
