"""One request to the dashboard: what it asks, and the page or redirect that answers it."""

import re
from collections.abc import Collection
from datetime import UTC, datetime, tzinfo
from functools import cache, cached_property
from http import HTTPStatus
from importlib.resources import files
from typing import Any
from urllib.parse import quote, unquote, urlencode
from zlib import crc32

from jinja2 import Environment, PackageLoader, StrictUndefined
from litestar import Request, Response
from litestar.exceptions import ClientException
from litestar.template.base import csrf_token

from litestar_queues.config.dashboard import DashboardConfig
from litestar_queues.formatting import brief, suggestion
from litestar_queues.service import QueueService
from litestar_queues.web.dashboard import wording

_ASSETS = {
    "dashboard.css": "text/css",
    "dashboard.js": "text/javascript",
    "schedules.css": "text/css",
    "schedules.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_OWN_PAGE = re.compile(r"(/schedules?)?(\?[\w%+=&.~-]*)?", re.ASCII)
_NOTICE = ("done", "count")

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(wording.FILTERS)
_templates.globals["parts"] = _templates.get_template("parts.html").module
_templates.globals["pieces"] = _templates.get_template("schedule_parts.html").module


class Refusal(ClientException):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail=detail, status_code=status)


def home_route(config: DashboardConfig) -> str:
    """The name of a dashboard's first route. An app may have several dashboards."""
    return f"litestar_queues.dashboard:{config.path}"


class RequestContext:
    def __init__(self, request: Request[Any, Any, Any], service: QueueService, config: DashboardConfig) -> None:
        self.request = request
        self.service = service
        self.read_only = config.read_only
        self._home_route = home_route(config)
        self._fields = dict(request.query_params.items())

    async def read_form(self) -> None:
        self._fields |= {name: str(value) for name, value in (await self.request.form()).items()}

    def field(self, name: str) -> str:
        """Return a field of the query or the form. One that is missing is empty."""
        return str(self._fields.get(name, "")).strip()

    def fields(self, *known: str) -> dict[str, str]:
        """Return the fields that are filled in. An unknown one is refused, or a misspelt filter would match all."""
        for name in self._fields.keys() - {*known, *_NOTICE, "_csrf_token"}:
            hint = suggestion(name[:100], known) or f" It takes {', '.join(known)}."
            raise Refusal(400, f"This page has no parameter {brief(name)}.{hint}")
        for name in known:
            if len(self.request.query_params.getall(name, [])) > 1:
                raise Refusal(400, f"{name} is given more than once. Give it one value.")
        return {name: self.field(name) for name in known if self.field(name)}

    def time(self, name: str, zone: tzinfo = UTC, *, fold: int = 0) -> datetime:
        """Return a field as a time, read in ``zone`` unless it has an offset."""
        try:
            time = datetime.fromisoformat(self.field(name).upper())
        except ValueError:
            given = brief(self.field(name))
            raise Refusal(400, f"{name} must be a date and time such as 2030-01-31 14:00, not {given}.") from None
        return time if time.tzinfo else time.replace(tzinfo=zone, fold=fold)

    def action(self, known: Collection[str]) -> str:
        action: str = self.request.path_params["action"]
        if action not in known:
            raise Refusal(404, f"There is no action {brief(action)} here. There are {', '.join(known)}.")
        return action

    def url(self, page: str = "", /, **query: object) -> str:
        return self.page(self._home + page or "/", **query)

    def page(self, page: str, /, **query: object) -> str:
        """Return an address within the dashboard."""
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return f"{page}?{given}" if given else page

    def asset_url(self, name: str) -> str:
        return self.url(f"/assets/{name}", version=crc32(_asset(name)))

    @property
    def csrf_token(self) -> str:
        """The token of the app's CSRF middleware, if it has that."""
        return csrf_token({"request": self.request})

    def render(self, template: str, status_code: int = 200, /, **values: Any) -> Response[Any]:
        notice = wording.notice(*map(self.field, _NOTICE))
        html = _templates.get_template(f"{template}.html").render(context=self, url=self.url, notice=notice, **values)
        return Response(html, status_code=status_code, media_type="text/html", headers=_HEADERS)

    def refuse(self, status: int, detail: str) -> Response[Any]:
        title = "The store is not answering" if status == 503 else HTTPStatus(status).phrase.capitalize()
        return self.render("refusal", status, title=title, detail=detail, status=status)

    def redirect(self, page: str, done: str, count: int | str | None = None) -> Response[Any]:
        """Go to a page of the dashboard, which then says what was done."""
        path, _, query = page.partition("?")
        location = self.url(path, done=done, count=count) + (query and f"&{query}")
        return Response(b"", status_code=303, media_type="text/plain", headers=_HEADERS | {"Location": location})

    def back(self) -> str:
        """Return the page that a form was on."""
        if not _OWN_PAGE.fullmatch(page := self.field("back")):
            raise Refusal(400, f"back must be a page of the dashboard, not {brief(page)}.")
        return page

    @cached_property
    def _home(self) -> str:
        scope = self.request.scope
        # A Litestar app that mounts this one takes its prefix off the path, and does not add it to the root path.
        root, asked, own = map(_segments, (scope.get("root_path", ""), unquote(scope["raw_path"]), scope["path"]))
        outer = asked[: max(len(asked) - len(own), 0)]
        prefix = outer if outer[: len(root)] == root else root + outer
        home = _segments(self.request.app.route_reverse(self._home_route))
        return quote("".join(f"/{each}" for each in prefix + home))


def _segments(path: str) -> list[str]:
    return [each for each in path.partition("?")[0].split("/") if each]


async def serve_asset(context: RequestContext) -> Response[Any]:
    name = context.request.path_params["name"]
    if name not in _ASSETS:
        raise Refusal(404, f"There is no asset named {brief(name)}.")
    headers = _HEADERS | {"Cache-Control": "private, max-age=31536000, immutable"}
    return Response(_asset(name), media_type=_ASSETS[name], headers=headers)


@cache
def _asset(name: str) -> bytes:
    return (files(__package__) / "assets" / name).read_bytes()
