"""What makes two definitions of a schedule the same, in every process and in every release.

The fields of the first release are always spelt out, in their order. A field that came later is spelt out only when it
is set, so adding one to ``JobTemplate`` changes no stored text and no fingerprint.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from litestar_queues.encoding.signature import Signature
from litestar_queues.jobs.options import JobTemplate

_FIRST_TEMPLATE_FIELDS = 9
_encode = msgspec.json.Encoder(enc_hook=str).encode


def template_text(template: JobTemplate) -> str:
    return msgspec.json.encode(_spelt_out(template)).decode()


def fingerprint(timing: str, template: JobTemplate, payload: str, signature: Signature) -> str:
    """Return a digest that the order of sets and of dicts does not change."""
    if template.metadata:
        template = template._replace(metadata=_canonical_text(msgspec.json.decode(template.metadata)))
    # Only the annotations tell a set from a list.
    parts = timing, _spelt_out(template), _canonical_text(signature.decode(payload))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _spelt_out(template: JobTemplate) -> tuple[Any, ...]:
    end = len(template)
    while end > _FIRST_TEMPLATE_FIELDS and template[end - 1] == template._field_defaults[template._fields[end - 1]]:
        end -= 1
    return template[:end]


def _canonical_text(value: Any) -> str:
    return _encode(_canonical(value)).decode()


def _canonical(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value), key=_encode)
    if isinstance(value, Mapping):
        return {key: _canonical(value[key]) for key in sorted(value, key=_encode)}
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return _canonical(tag | msgspec.structs.asdict(value))
    if hasattr(value, "model_fields_set"):
        return _canonical(dict(value))
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else getattr(value, "__attrs_attrs__", ())
    return _canonical({each.name: getattr(value, each.name) for each in fields}) if fields else value
