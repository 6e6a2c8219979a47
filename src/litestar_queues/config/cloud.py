"""Settings for running with no process kept alive: the endpoints, Cloud Tasks and Cloud Run Jobs.

A duration reads back as it was given. Its parsed value is held beside it, under the same name with ``_seconds``.
"""

import base64
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any
from urllib.parse import urlsplit

from litestar_queues.errors import ConfigurationError
from litestar_queues.times import Duration
from litestar_queues.validation import integer, kinds, seconds_within, words

TokenProvider = Callable[[], str] | Callable[[], Awaitable[str]]

SECRET_PREFIX = "whsec_"
SHORTEST_SECRET = 24

_PLACE = r"projects/[a-z0-9][a-z0-9.:-]*/locations/[a-z][a-z0-9-]*"
_QUEUE_PATH = re.compile(rf"{_PLACE}/queues/[A-Za-z0-9-]{{1,100}}")
_JOB_PATH = re.compile(rf"{_PLACE}/jobs/[a-z]([a-z0-9-]{{0,61}}[a-z0-9])?")
_ACCOUNT = re.compile(r"[a-z0-9._+-]+@[a-z0-9.-]+\.[a-z]+")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(kw_only=True)
class GoogleAccess:
    """How calls to one of Google's APIs are made.

    Attributes:
        api_url: Where the API answers.
        token_provider: Returns an OAuth access token, and is asked before every call. A blocking one runs in a
            thread. Without one, tokens come from `token_url`.
        token_url: The metadata server's token address, which answers inside Google Cloud only.
        api_timeout: How long one call may take.
    """

    api_url: str
    token_provider: TokenProvider | None = field(default=None, repr=False)
    token_url: str = "http://metadata.google.internal/computeMetadata/v1/instance/service-accounts/default/token"
    api_timeout: Duration = 5

    def __post_init__(self) -> None:
        self.api_url = secure_url(self.api_url, "api_url")
        self.api_timeout_seconds = seconds_within(self.api_timeout, "api_timeout", 0.01, 60)
        if self.token_provider is not None and not callable(self.token_provider):
            raise ConfigurationError("token_provider must be a function that returns an access token, not a token.")


@dataclass
class CloudRunJobsConfig(GoogleAccess):
    """Runs each job in its own execution of a Cloud Run Job, whose command is `litestar queues run-job`.

    Attributes:
        job_path: `projects/PROJECT/locations/REGION/jobs/JOB`.
        queues: Inside a `CloudTasksConfig`, the queues whose jobs run this way.
        longest_execution: The longest timeout that Cloud Run accepts for this Job: 168 hours, or 1 with a GPU.
        starts_per_minute: The most executions that one process starts in a minute. Google's quota is 180.
        start_grace: How long an execution may take to start before maintenance asks what became of it.
    """

    job_path: str
    _: KW_ONLY
    queues: Sequence[str] = ()
    longest_execution: Duration = 168 * 3600
    starts_per_minute: int = 180
    start_grace: Duration = 600
    api_url: str = "https://run.googleapis.com"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.job_path = _resource(self.job_path, "job_path", _JOB_PATH, "jobs/JOB")
        self.queues = words(self.queues, "queues")
        self.longest_execution_seconds = seconds_within(self.longest_execution, "longest_execution", 600, 168 * 3600)
        self.start_grace_seconds = seconds_within(self.start_grace, "start_grace", 1, 24 * 3600)
        integer(self.starts_per_minute, "starts_per_minute", least=1)


@dataclass
class CloudTasksConfig(GoogleAccess):
    """Has Cloud Tasks deliver each job to this app's `POST /_queues/run`.

    Attributes:
        queue_path: `projects/PROJECT/locations/REGION/queues/QUEUE`. The queue must exist.
        service_url: The app's address as Google reaches it, with the app's own path prefix if it has one.
        service_account: The account whose ID token Google attaches to each delivery.
        audience: That token's audience. Unless set, `service_url` without its path.
        queue_paths: Other Cloud Tasks queues for some of the app's queues, by name, each with its own rate.
        dispatch_deadline: How long Google waits for a delivery's answer. Keep it equal to the Cloud Run
            service's request timeout, which is also five minutes unless set.
        maintenance_interval: How often Cloud Tasks triggers maintenance. `None` leaves that to other callers.
        delivery_grace: How late a delivery may be before maintenance asks what became of it.
        cloud_run_jobs: Sends the jobs of chosen queues on to a Cloud Run Job when they are due.
    """

    queue_path: str
    service_url: str
    service_account: str
    _: KW_ONLY
    audience: str = ""
    queue_paths: Mapping[str, str] = field(default_factory=dict)
    dispatch_deadline: Duration = 300
    maintenance_interval: Duration | None = 300
    delivery_grace: Duration = 120
    cloud_run_jobs: CloudRunJobsConfig | None = None
    api_url: str = "https://cloudtasks.googleapis.com"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.queue_path = _resource(self.queue_path, "queue_path", _QUEUE_PATH, "queues/QUEUE")
        self.queue_paths = {
            queue: _resource(path, f"queue_paths[{queue!r}]", _QUEUE_PATH, "queues/QUEUE")
            for queue, path in self.queue_paths.items()
        }
        self.service_url = secure_url(self.service_url, "service_url")
        address = urlsplit(self.service_url)
        if "_queues" in address.path.split("/"):
            raise ConfigurationError(f"service_url is the app's own address: end {self.service_url!r} before /_queues.")
        self.service_account = _account(self.service_account, "service_account")
        self.audience = (self.audience or f"{address.scheme}://{address.netloc}").strip()
        self.dispatch_deadline_seconds = seconds_within(
            self.dispatch_deadline, "dispatch_deadline", 15, 1800, " Longer work belongs in a CloudRunJobsConfig."
        )
        self.delivery_grace_seconds = seconds_within(self.delivery_grace, "delivery_grace", 1, 24 * 3600)
        self.maintenance_interval_seconds = None
        if (interval := self.maintenance_interval) is not None:
            self.maintenance_interval_seconds = seconds_within(interval, "maintenance_interval", 10, 7 * 24 * 3600)
        kinds(self, optional=True, cloud_run_jobs=CloudRunJobsConfig)
        if self.cloud_run_jobs is not None and not self.cloud_run_jobs.queues:
            raise ConfigurationError(
                "cloud_run_jobs names no queue. Say which queues it runs, as in CloudRunJobsConfig(..., "
                "queues=['video']), or make it the execution_backend itself to run them all."
            )

    def check_endpoints(self, endpoints: "EndpointConfig | None") -> None:
        """Raise unless these endpoints would accept this back end's deliveries."""
        if not (
            endpoints
            and self.service_account in endpoints.service_accounts
            and self.audience in endpoints.accepted_audiences
        ):
            raise ConfigurationError(
                "This app would refuse the deliveries of its own Cloud Tasks. Give QueueConfig endpoints="
                f"EndpointConfig(service_accounts=[{self.service_account!r}], audience={self.audience!r})."
            )


@dataclass(kw_only=True)
class EndpointConfig:
    """Mounts `POST /_queues/maintenance` and `POST /_queues/run`, and says who may call them.

    Each list may also be one string, with commas or spaces between its items.

    Attributes:
        signing_secrets: Standard Webhooks secrets. A call signed with any of them is accepted.
        service_accounts: The Google accounts whose ID tokens are accepted.
        audience: The audience, or audiences, that such a token must name: usually the service's URL.
        trust_cloud_run_iam: Accept a token whose signature Cloud Run checked and then removed. Anyone can write
            such a token, so this is safe only on a service that refuses unauthenticated calls.
        jwks_url: Where Google publishes the keys that sign its tokens.
        opt: Added to the routes' `opt`, for middleware of your own that needs a key to let them through.
    """

    signing_secrets: Sequence[str] = field(default=(), repr=False)
    service_accounts: Sequence[str] = ()
    audience: Sequence[str] | None = None
    trust_cloud_run_iam: bool = False
    jwks_url: str = "https://www.googleapis.com/oauth2/v3/certs"
    opt: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.signing_secrets = words(self.signing_secrets, "signing_secrets")
        for secret in self.signing_secrets:
            signing_key(secret)
        accounts = words(self.service_accounts, "service_accounts")
        self.service_accounts = tuple(_account(account, "service_accounts") for account in accounts)
        self.audience = words(self.audience, "audience")
        self.jwks_url = secure_url(self.jwks_url, "jwks_url")
        if self.audience and not self.service_accounts:
            raise ConfigurationError(
                "EndpointConfig has an audience but no service_accounts. Any Google account can get a token for "
                "any audience, so list the accounts that may call."
            )
        if not self.signing_secrets and not self.service_accounts:
            raise ConfigurationError(
                "EndpointConfig has no way to tell who is calling. Give it signing_secrets= (`litestar queues "
                "make-secret` prints one), or service_accounts= and audience= for Google's callers."
            )
        if self.service_accounts and not self.audience:
            raise ConfigurationError(
                "EndpointConfig has service_accounts but no audience. Set audience= to the value that callers "
                "put in their tokens, usually the service's URL."
            )
        kinds(self, trust_cloud_run_iam=bool)

    @property
    def accepted_audiences(self) -> list[str]:
        """Each audience with and without a final slash, since a URL is typed both ways."""
        return [audience.rstrip("/") + end for audience in self.audience or () for end in ("", "/")]


def signing_key(secret: str) -> bytes:
    """The HMAC key inside a Standard Webhooks secret. No error repeats the secret."""
    remedy = "Make one with litestar_queues.make_secret(), or with `litestar queues make-secret`."
    encoded = secret.strip().removeprefix(SECRET_PREFIX).rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ConfigurationError(f"A signing secret must be {SECRET_PREFIX} followed by base64. {remedy}") from None
    if len(key) < SHORTEST_SECRET:
        raise ConfigurationError(
            f"A signing secret is too short: it holds {len(key)} bytes, and needs {SHORTEST_SECRET}. {remedy}"
        )
    return key


def _resource(given: str, option: str, pattern: re.Pattern[str], ending: str) -> str:
    path = str(given).strip().strip("/")
    if not pattern.fullmatch(path):
        raise ConfigurationError(
            f"{option} must look like 'projects/PROJECT/locations/REGION/{ending}', got {given!r}."
        )
    return path


def _account(given: str, option: str) -> str:
    account = str(given).strip().removeprefix("serviceAccount:").lower()
    if not _ACCOUNT.fullmatch(account):
        raise ConfigurationError(
            f"{option} must be an address such as 'NAME@PROJECT.iam.gserviceaccount.com', got {given!r}."
        )
    return account


def secure_url(given: str, option: str) -> str:
    """Tokens and keys travel to and from these addresses, so plain HTTP is for this machine only."""
    try:
        url = urlsplit(str(given).strip())
        _ = url.port  # Reading it checks it.
    except ValueError as error:
        raise ConfigurationError(f"{option} is not a URL: {error}.") from None
    if url.username or url.password or url.query or url.fragment:
        raise ConfigurationError(f"{option} must have no user, password, query or fragment.")
    if not url.hostname or not (url.scheme == "https" or (url.scheme == "http" and url.hostname in _LOOPBACK)):
        raise ConfigurationError(f"{option} must begin with https:// (or http:// for localhost), got {given!r}.")
    return url.geturl().rstrip("/")
