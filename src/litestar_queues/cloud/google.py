"""Authorised calls to Google's REST APIs."""

import asyncio
import inspect
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from litestar_queues.cloud.http import http_client, unlogged
from litestar_queues.config.cloud import GoogleAccess

if TYPE_CHECKING:
    import httpx

CONCURRENT_CALLS = 20
TOKEN_RENEWAL_MARGIN = 225
TRANSIENT = {"NO_ANSWER", "ABORTED", "DEADLINE_EXCEEDED", "INTERNAL", "UNAUTHENTICATED", "UNAVAILABLE"}


class GoogleError(Exception):
    """A call failed. `status` is Google's name for the failure, or `NO_ANSWER` when it may have taken effect."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class _Failure(msgspec.Struct):
    status: str
    message: str = ""


class _ErrorReply(msgspec.Struct):
    error: _Failure


class _TokenReply(msgspec.Struct):
    access_token: str
    expires_in: float


class GoogleApi:
    """One API's connection pool and access token. Nothing is opened before the first call."""

    def __init__(self, access: GoogleAccess) -> None:
        self._access = access
        self._timeout = access.api_timeout_seconds
        # A client for each call under way: with one pool of many connections, a call takes 2.7 ms of CPU and not 1.
        self._idle: list[httpx.AsyncClient] = []
        self._semaphore = asyncio.Semaphore(CONCURRENT_CALLS)
        self._answered_at = -math.inf
        self._token_lock = asyncio.Lock()
        self._token = ""
        self._renew_token_at = -math.inf

    async def call(self, method: str, path: str, body: object = None, *, none_if: str | None = None) -> Any:
        """Make one call, within `api_timeout` of its start. Every failure but `none_if` is a `GoogleError`."""
        import httpx  # Here, so that only those who call Google pay for the import.

        try:
            async with self._when_free(), asyncio.timeout(self._timeout):
                headers = {"authorization": f"Bearer {await self._access_token()}"}
                client = self._idle.pop() if self._idle else http_client(timeout=None)
                try:
                    url = f"{self._access.api_url}/v2/{path}"
                    response = await unlogged(client.request(method, url, json=body, headers=headers))
                finally:
                    self._idle.append(client)
            self._answered_at = time.monotonic()
            if response.is_success:
                return msgspec.json.decode(response.content, type=dict[str, Any])
            if response.status_code == httpx.codes.UNAUTHORIZED:
                self._renew_token_at = -math.inf
            failure = msgspec.json.decode(response.content, type=_ErrorReply).error
        except (TimeoutError, httpx.HTTPError, msgspec.DecodeError) as error:
            # Only the error's type is shown: its text can quote the request's headers.
            raise GoogleError("NO_ANSWER", f"{type(error).__name__} from {self._access.api_url}") from None
        if failure.status == none_if:
            return None
        raise GoogleError(failure.status, failure.message)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    @asynccontextmanager
    async def _when_free(self) -> AsyncIterator[None]:
        """Wait behind other calls for as long as Google answers them. A burst is slow then, and an outage is not."""
        while True:
            try:
                async with asyncio.timeout(self._timeout):
                    await self._semaphore.acquire()
                break
            except TimeoutError:
                if time.monotonic() - self._answered_at >= self._timeout:
                    raise
        try:
            yield
        finally:
            self._semaphore.release()

    async def _access_token(self) -> str:
        provider = self._access.token_provider
        try:
            if provider is None:
                return await self._metadata_token()
            token = provider() if inspect.iscoroutinefunction(provider) else await asyncio.to_thread(provider)
            return str(await token if inspect.isawaitable(token) else token).strip()
        except Exception as error:
            source = (
                "token_provider" if provider else f"{self._access.token_url} (off Google Cloud, set token_provider=)"
            )
            raise GoogleError("UNAUTHENTICATED", f"no access token from {source}: {error!r}") from error

    async def _metadata_token(self) -> str:
        async with self._token_lock:
            # Wall time, because a monotonic clock may stand still while an instance is suspended.
            if time.time() >= self._renew_token_at:
                async with http_client(trust_env=False) as client:  # A proxy must not see the token.
                    response = await unlogged(client.get(self._access.token_url, headers={"metadata-flavor": "Google"}))
                reply = msgspec.json.decode(response.raise_for_status().content, type=_TokenReply)
                self._token = reply.access_token
                self._renew_token_at = time.time() + reply.expires_in - TOKEN_RENEWAL_MARGIN
            return self._token
