"""Verifies the ID tokens that Cloud Tasks and Cloud Scheduler attach. Needs the `gcp` extra."""

import asyncio
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import httpx
import jwt

from litestar_queues.cloud.http import http_client, unlogged
from litestar_queues.config.cloud import EndpointConfig
from litestar_queues.web.signatures import CallerRefused

ISSUERS = ("https://accounts.google.com", "accounts.google.com")
REMOVED_SIGNATURE = "SIGNATURE_REMOVED_BY_GOOGLE"
LEEWAY = 60
LONGEST_TOKEN = 8192
UNKNOWN_KEY_PAUSE = 30
FAILED_FETCH_PAUSE = 1

_CLAIM_CHECKS: Any = {
    "require": ["aud", "email", "exp", "iat", "iss"],
    **{f"verify_{claim}": True for claim in ("aud", "exp", "iat", "iss", "nbf")},
}


class GoogleKeys:
    """Google's signing keys, kept as long as it says. Callers cannot make us fetch them more than now and then."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._lock = asyncio.Lock()
        self._expires_at = self._unknown_key_at = self._failed_at = -math.inf

    async def get(self, key_id: str) -> jwt.PyJWK | None:
        """The key of that id, if Google has one. Raises `ConnectionError` when there is no telling."""
        if key_id in self._keys and time.monotonic() < self._expires_at:
            return self._keys[key_id]
        async with self._lock:
            now = time.monotonic()
            if now >= self._expires_at:
                await self._fetch()
            elif key_id not in self._keys and now >= self._unknown_key_at + UNKNOWN_KEY_PAUSE:
                self._unknown_key_at = now
                await self._fetch()
            return self._keys.get(key_id)

    async def _fetch(self) -> None:
        if time.monotonic() < self._failed_at + FAILED_FETCH_PAUSE:
            raise ConnectionError(f"{self._url} failed a moment ago")
        try:
            async with http_client(timeout=5) as client:
                response = (await unlogged(client.get(self._url))).raise_for_status()
            self._keys = {key.key_id: key for key in jwt.PyJWKSet.from_dict(response.json()).keys}
        except (httpx.HTTPError, jwt.PyJWTError, ValueError) as error:
            self._failed_at = time.monotonic()
            raise ConnectionError(f"{self._url} gave no keys: {error!r}") from error
        max_age = re.search(r"max-age=(\d+)", response.headers.get("cache-control", ""))
        self._expires_at = time.monotonic() + (int(max_age[1]) if max_age else 300)


class IdTokenVerifier:
    """Checks a token's signature, issuer, audience, lifetime and account."""

    def __init__(self, config: EndpointConfig) -> None:
        self._config = config
        self._keys = GoogleKeys(config.jwks_url)

    async def verify(self, headers: Mapping[str, str]) -> None:
        """Raise `CallerRefused` unless the request carries a token of an allowed account."""
        try:
            claims = await self._claims(self._token(headers))
        except jwt.PyJWTError as error:
            raise CallerRefused(f"its ID token is not valid ({type(error).__name__})") from None
        if claims.get("email_verified") is not True:
            raise CallerRefused("its ID token's email is not verified")
        if str(claims["email"]).lower() not in self._config.service_accounts:
            raise CallerRefused("its ID token is from an account that is not in service_accounts")

    def _token(self, headers: Mapping[str, str]) -> str:
        header = headers.get("authorization", "")
        if self._config.trust_cloud_run_iam:
            # Given both headers, Cloud Run checks only this one, so the other proves nothing.
            header = headers.get("x-serverless-authorization", header)
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or len(token) > LONGEST_TOKEN:
            raise CallerRefused("it carries neither a signature nor an ID token")
        return token.strip()

    async def _claims(self, token: str) -> dict[str, Any]:
        signed_part, _, signature = token.rpartition(".")
        if signature == REMOVED_SIGNATURE:
            if not self._config.trust_cloud_run_iam:
                raise CallerRefused(
                    "Cloud Run removed its ID token's signature. If this service refuses unauthenticated calls, "
                    "set EndpointConfig(trust_cloud_run_iam=True)"
                )
            return self._decode(f"{signed_part}.", key=None)
        key_id = jwt.get_unverified_header(token).get("kid")
        key = await self._keys.get(key_id) if key_id else None
        if key is None:
            raise CallerRefused("its ID token was signed by none of Google's keys")
        return self._decode(token, key)

    def _decode(self, token: str, key: jwt.PyJWK | None) -> dict[str, Any]:
        return jwt.decode(
            token,
            key or "",
            algorithms=["RS256"],
            audience=self._config.accepted_audiences,
            issuer=ISSUERS,
            leeway=LEEWAY,
            options=_CLAIM_CHECKS | {"verify_signature": key is not None},
        )
