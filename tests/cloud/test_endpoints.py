import asyncio
import base64
import json
import sys
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from litestar import Litestar, Response, get
from litestar.config.csrf import CSRFConfig
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException
from litestar.middleware import AbstractAuthenticationMiddleware, ASGIMiddleware, DefineMiddleware
from litestar.middleware.session.server_side import ServerSideSessionConfig
from litestar.params import HeaderParameter
from litestar.response import Redirect
from litestar.security.jwt import JWTAuth
from litestar.security.session_auth import SessionAuth
from standardwebhooks import Webhook

from litestar_queues import (
    ConfigurationError,
    EndpointConfig,
    QueueConfig,
    QueuePlugin,
    WorkerConfig,
    make_secret,
    signed_headers,
    task,
)
from tests.cloud.deployment import serve
from tests.cloud.stand_in import INVOKER

SECRET, OLD_SECRET = make_secret(), make_secret()
AUDIENCE = "https://shop.example"
RUN, MAINTENANCE = "/_queues/run", "/_queues/maintenance"
UNAUTHORIZED = {"status_code": 401, "detail": "Unauthorized"}


@asynccontextmanager
async def running(endpoints, store="memory", **app_options):
    """Give a client of an app with no worker, its service, and a job that is due."""

    @task("double")
    async def double(number: int) -> int:
        return 2 * number

    plugin = QueuePlugin(
        QueueConfig(queue_backend=store, worker=WorkerConfig(placement="external"), endpoints=endpoints)
    )
    async with serve(Litestar(plugins=[plugin], logging_config=None, **app_options)) as client:
        yield client, plugin.service, await plugin.service.enqueue(double, 21)


def by_signature(**settings):
    return EndpointConfig(signing_secrets=[SECRET, OLD_SECRET], **settings)


def by_token(google, **settings):
    return EndpointConfig(service_accounts=[INVOKER], audience=AUDIENCE, jwks_url=google.jwks_url, **settings)


def naming(job):
    return json.dumps({"job_id": job.id}).encode()


def bearer(token, header="Authorization"):
    return {header: f"Bearer {token}"}


def signed_post(client, path, body=b"", secret=SECRET):
    return client.post(path, content=body, headers=signed_headers(secret, body))


def test_signatures_agree_with_the_standard_library():
    body = '{"phases": ["schedules"], "note": "é"}'
    assert Webhook(SECRET).verify(body, signed_headers(SECRET, body)) == json.loads(body)

    at = datetime(2031, 5, 6, 7, 8, 9, tzinfo=UTC)
    headers = signed_headers(SECRET, body, at=at)
    assert headers["webhook-signature"] == Webhook(SECRET).sign(headers["webhook-id"], at, body)
    with pytest.raises(ConfigurationError, match="time zone"):
        signed_headers(SECRET, body, at=at.replace(tzinfo=None))


async def test_signed_calls_run_jobs_and_maintenance_on_any_store(url):
    async with running(by_signature(), url) as (client, service, job):
        for _ in range(2):
            assert (await signed_post(client, RUN, naming(job))).status_code == 204
        assert ((await job.refresh()).status, job.result) == ("completed", 42)

        later = await service.enqueue(service.tasks.by_name["double"].using(delay=60), 1)
        for body in (naming(later), b'{"job_id": "999"}'):
            assert (await signed_post(client, RUN, body)).status_code == 204
        assert (await later.refresh()).status == "scheduled"

        everything = (await signed_post(client, MAINTENANCE, secret=OLD_SECRET)).json()
        assert list(everything) == ["schedules", "stale", "expired", "dispatch", "retention"]
        assert all(phase["finished"] for phase in everything.values())

        body, now = '{"phases": [" Schedules"]}', datetime.now(UTC)
        signatures = [Webhook(secret).sign("msg_1", now, body) for secret in (make_secret(), SECRET)]
        headers = {"webhook-id": "msg_1", "webhook-timestamp": str(int(now.timestamp()))}
        headers |= {"webhook-signature": " ".join(signatures), "content-type": "application/octet-stream"}
        assert list((await client.post(MAINTENANCE, content=body, headers=headers)).json()) == ["schedules"]


async def test_a_bad_signature_gets_401_and_changes_nothing(caplog):
    async with running(by_signature()) as (client, _, job):
        body, now = naming(job), datetime.now(UTC)
        good = signed_headers(SECRET, body)
        for headers in (
            {},
            signed_headers(make_secret(), body),
            signed_headers(SECRET, body + b" "),
            signed_headers(SECRET, body, at=now - timedelta(seconds=310)),
            signed_headers(SECRET, body, at=now + timedelta(seconds=310)),
            *(good | {"webhook-signature": wrong} for wrong in ("", "v1", "v1,", "v1,%%%", "v1,é".encode())),
            good | {"webhook-signature": good["webhook-signature"].replace("v1,", "v2,")},
            *(good | {"webhook-timestamp": wrong} for wrong in ("", "now", "1e9", "nan", "-1", "9" * 5000)),
            good | {"webhook-timestamp": str(int(good["webhook-timestamp"]) + 1)},
            *(good | {"webhook-id": wrong} for wrong in ("", "msg_other", "a.b")),
            bearer(SECRET),
        ):
            response = await client.post(RUN, content=body, headers=headers)
            assert (response.status_code, response.json()) == (401, UNAUTHORIZED), headers
        assert (await job.refresh()).status == "pending"

        nearly_stale = signed_headers(SECRET, body, at=now - timedelta(seconds=280))
        assert (await client.post(RUN, content=body, headers=nearly_stale)).status_code == 204
    assert "off this machine's clock" in caplog.text
    assert SECRET.removeprefix("whsec_") not in caplog.text


async def test_a_bad_body_gets_4xx_and_changes_nothing():
    async def in_chunks():
        for _ in range(5):
            yield b" " * 1000

    async with running(by_signature()) as (client, service, job):
        expired = await service.enqueue(service.tasks.by_name["double"].using(expires=0.001), 1)
        neither = [b"[]", b"null", b"{", b"\xff", b'{"\xff": 1}', b"[" * 4000]
        not_runs = [b"", b"{}", b'{"phases": ["expired"]}', naming(job)[:-1] + b', "task": "double"}']
        not_runs += [b'{"job_id": %s}' % each for each in (b"true", b"1.5", b"-1", b'"1; --"', b"9" * 30, b"[1]")]
        not_maintenance = [naming(job), b'{"phases": ["expired", "<b>"]}', b'{"phases": "expired"}', b'{"phase": []}']
        for path, bodies in ((RUN, neither + not_runs), (MAINTENANCE, neither + not_maintenance)):
            for body in bodies:
                response = await signed_post(client, path, body)
                assert (response.status_code, response.json()["detail"][:16]) == (400, "The body must be"), body
                assert "<b>" not in response.text
        assert (await signed_post(client, RUN, naming(job) + b" " * 4096)).status_code == 413
        assert (await client.post(MAINTENANCE, content=in_chunks())).status_code == 413
        assert (await client.get(MAINTENANCE)).status_code == 405
        assert [(await each.refresh()).record.finished_at for each in (job, expired)] == [None, None]


async def test_only_a_token_of_an_allowed_account_for_this_audience_is_accepted(google):
    good, now = google.id_token(AUDIENCE), int(time.time())
    claims = jwt.decode(good, options={"verify_signature": False})
    odd_header = base64.urlsafe_b64encode(b'{"alg": "RS256", "kid": ["first"]}').decode().rstrip("=")
    async with running(by_token(google)) as (client, _, job):
        for token in (
            google.id_token(AUDIENCE, email="someone@other.iam.gserviceaccount.com"),
            google.id_token("https://other.example"),
            google.id_token(str(client.base_url)),
            google.id_token(AUDIENCE, iss="https://accounts.google.com.example"),
            google.id_token(AUDIENCE, email_verified=False),
            google.id_token(AUDIENCE, exp=now - 90),
            google.id_token(AUDIENCE, iat=now + 90),
            *(google.id_token(AUDIENCE, **{claim: None}) for claim in ("aud", "email", "email_verified", "exp", "iss")),
            google.id_token(AUDIENCE, signed_by="second"),
            jwt.encode(claims, None, "none", {"kid": "first"}),
            jwt.encode(claims, "k" * 32, "HS256", {"kid": "first"}),
            good.rpartition(".")[0] + ".SIGNATURE_REMOVED_BY_GOOGLE",
            odd_header + good[good.index(".") :],
            *("x", "a.b.c", good[:-9], good + "A" * 9000),
        ):
            response = await client.post(RUN, content=naming(job), headers=bearer(token))
            assert (response.status_code, response.json()) == (401, UNAUTHORIZED), token
        assert (await signed_post(client, RUN, naming(job))).status_code == 401
        assert (await job.refresh()).status == "pending"

        for token in (good, google.id_token(AUDIENCE + "/", iss="accounts.google.com", iat=now + 30)):
            assert (await client.post(RUN, content=naming(job), headers=bearer(token))).status_code == 204
        assert (await job.refresh()).result == 42
    assert google.calls["Keys"] == 1


async def test_keys_follow_rotation_and_callers_cannot_force_fetches(google):
    async with running(by_token(google, signing_secrets=SECRET)) as (client, *_):

        async def status_with(token):
            return (await client.post(MAINTENANCE, headers=bearer(token))).status_code

        assert await asyncio.gather(*(status_with(google.id_token(AUDIENCE)) for _ in range(5))) == [200] * 5
        retired, google.key_id = google.id_token(AUDIENCE), "second"
        assert await status_with(google.id_token(AUDIENCE)) == 200
        assert [await status_with(retired) for _ in range(5)] == [401] * 5
        assert (await signed_post(client, MAINTENANCE)).status_code == 200
    assert google.calls["Keys"] == 2


async def test_without_googles_keys_the_caller_is_told_to_call_again(google):
    google.key_lifetime = 0
    async with running(by_token(google)) as (client, *_):
        headers = bearer(google.id_token(AUDIENCE))
        assert (await client.post(MAINTENANCE, headers=headers)).status_code == 200
        google.broken["Keys"] = "UNAVAILABLE"
        assert (await client.post(MAINTENANCE, headers=headers)).status_code == 503


async def test_trusting_cloud_run_iam_waives_the_signature_and_nothing_else(google):
    def stripped(audience=AUDIENCE, **claims):
        return google.id_token(audience, **claims).rpartition(".")[0] + ".SIGNATURE_REMOVED_BY_GOOGLE"

    stranger = stripped(email="someone@other.iam.gserviceaccount.com")
    async with running(by_token(google, trust_cloud_run_iam=True)) as (client, *_):
        for headers, status in (
            (bearer(stripped()), 200),
            (bearer(stripped(), "X-Serverless-Authorization"), 200),
            (bearer(stranger), 401),
            (bearer(stripped("https://other.example")), 401),
            (bearer(stripped(exp=1)), 401),
            (bearer(stripped(iss="someone")), 401),
            (bearer(stripped()) | bearer(stranger, "X-Serverless-Authorization"), 401),
        ):
            assert (await client.post(MAINTENANCE, headers=headers)).status_code == status


class Login(AbstractAuthenticationMiddleware):
    async def authenticate_request(self, connection):
        raise NotAuthorizedException


class OwnLogin(ASGIMiddleware):
    exclude_opt_key = "skip_login"

    async def handle(self, scope, receive, send, next_app):
        raise NotAuthorizedException


def staff_only(connection, handler):
    raise PermissionDeniedException


def no_user(*_):
    return None


@pytest.mark.parametrize(
    "login",
    [
        {"middleware": [Login]},
        {"middleware": [DefineMiddleware(Login, exclude_from_auth_key="open")]},
        {"on_app_init": [JWTAuth("k" * 32, no_user, exclude_opt_key="open").on_app_init]},
        {"on_app_init": [SessionAuth(ServerSideSessionConfig(), no_user, exclude_opt_key="open").on_app_init]},
        {"middleware": [OwnLogin()]},
        {"guards": [staff_only]},
    ],
)
async def test_the_routes_work_in_an_app_with_its_own_login_and_csrf(login):
    @get("/orders")
    async def orders() -> None: ...

    app_options = login | {
        "route_handlers": [orders],
        "path": "/api",
        "csrf_config": CSRFConfig("k" * 32, exclude_from_csrf_key="no_csrf"),
        "exception_handlers": dict.fromkeys((401, 403), lambda *_: Redirect("/login")),
    }
    async with running(by_signature(opt={"skip_login": True}), **app_options) as (client, _, job):
        assert (await client.get("/api/orders")).status_code == 302
        assert (await client.post("/api" + RUN, content=naming(job))).status_code == 401
        assert (await signed_post(client, "/api" + RUN, naming(job))).status_code == 204
        assert (await job.refresh()).result == 42


async def answer_early(request):
    return {"closed": True}


async def wrap_as_success(response):
    return Response({"data": None}, status_code=200)


@pytest.mark.parametrize(
    "app_wide",
    [
        {"before_request": answer_early},
        {"after_request": wrap_as_success},
        {"parameters": {"tenant": HeaderParameter(annotation=str, name="X-Tenant")}},
    ],
)
async def test_app_wide_hooks_and_parameters_leave_the_routes_alone(app_wide):
    async with running(by_signature(), **app_wide) as (client, _, job):
        assert (await client.post(RUN, content=naming(job))).status_code == 401
        assert (await signed_post(client, RUN, naming(job))).status_code == 204
        assert (await job.refresh()).result == 42
        assert "schedules" in (await signed_post(client, MAINTENANCE)).json()


async def test_no_route_is_mounted_or_advertised_unless_asked_for():
    async with running(None) as (client, *_):
        assert (await signed_post(client, MAINTENANCE)).status_code == 404
    async with running(by_signature()) as (client, *_):
        assert (await client.get("/schema/openapi.json")).json()["paths"] == {}


async def test_signed_calls_need_no_gcp_extra_and_tokens_name_it(google, monkeypatch):
    for module in ("jwt", "cryptography"):
        monkeypatch.setitem(sys.modules, module, None)
    async with running(by_signature()) as (client, *_):
        assert (await signed_post(client, MAINTENANCE)).status_code == 200
    with pytest.raises(ConfigurationError, match=r"\[gcp\]"):
        Litestar(plugins=[QueuePlugin(QueueConfig(endpoints=by_token(google)))], logging_config=None)
