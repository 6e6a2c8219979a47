"""Whether two payloads are the same call, though a deploy or another process wrote them differently."""

from contextlib import suppress
from typing import Any

import msgspec

from litestar_queues.encoding.signature import Signature


def meaning(signature: Signature, payload: str) -> bytes | str:
    """Return the same for payloads that differ only in the order of sets and dicts, in defaults, or in keywords."""
    with suppress(TypeError):  # It does not fit today's signature, or has no sorted form.
        call = signature.with_dependencies(*signature.decode(payload), {})
        given = {name: value for name, value in call.arguments.items() if name not in signature.dependencies}
        return msgspec.json.encode(given, order="sorted", enc_hook=_fields)
    return payload


def _fields(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError
    return value.model_dump()
