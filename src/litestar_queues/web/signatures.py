"""Standard Webhooks signatures: HMAC-SHA256 over a message id, a time and the raw body."""

import base64
import hmac
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from datetime import datetime

from litestar_queues.config.cloud import SECRET_PREFIX, signing_key
from litestar_queues.times import SECOND
from litestar_queues.validation import to_timestamp

TOLERANCE = 300
SIGNATURE_HEADER = "webhook-signature"

_MESSAGE_ID = re.compile(r"[!-\-/-~]{1,256}")  # Printable ASCII without the dot, which separates the signed parts.
_TIMESTAMP = re.compile(r"[0-9]{1,12}")


class CallerRefused(Exception):
    """A caller did not prove itself. The message is for the log, never for the caller, and quotes no input."""


def make_secret() -> str:
    """A new random secret for `EndpointConfig(signing_secrets=)`."""
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def signed_headers(secret: str, body: bytes | str = b"", *, at: datetime | None = None) -> dict[str, str]:
    """The headers that make an endpoint accept `body` within five minutes of `at`, which is now unless given."""
    message_id = f"msg_{secrets.token_hex(12)}"
    timestamp = str(int(time.time()) if at is None else to_timestamp(at, "at") // SECOND)
    raw_body = body.encode() if isinstance(body, str) else body
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        SIGNATURE_HEADER: _signature(secret, message_id, timestamp, raw_body),
    }


def verify_signature(accepted_secrets: Iterable[str], headers: Mapping[str, str], body: bytes) -> None:
    """Raise `CallerRefused` unless one of the secrets signed this body within the last or next five minutes."""
    message_id, timestamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    if not _MESSAGE_ID.fullmatch(message_id) or not _TIMESTAMP.fullmatch(timestamp):
        raise CallerRefused("its webhook-id or webhook-timestamp header is missing or malformed")
    expected = [_signature(secret, message_id, timestamp, body).encode() for secret in accepted_secrets]
    offered = headers.get(SIGNATURE_HEADER, "").encode().split()
    if not any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in offered):
        raise CallerRefused("its signature matches none of the signing secrets")
    if (skew := abs(time.time() - int(timestamp))) > TOLERANCE:
        raise CallerRefused(f"its timestamp is {skew:.0f} s off this machine's clock, and {TOLERANCE} s is allowed")


def _signature(secret: str, message_id: str, timestamp: str, body: bytes) -> str:
    digest = hmac.digest(signing_key(secret), f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return "v1," + base64.b64encode(digest).decode()
