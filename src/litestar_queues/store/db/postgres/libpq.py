"""libpq's connection parameters, honoured with asyncpg. One that cannot be honoured safely is refused by name."""

import os
import re
import ssl
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief, suggestion
from litestar_queues.store.db.postgres.sources import Source

_PASSED_ON = {
    *("user", "password", "dbname", "passfile", "application_name", "options", "target_session_attrs"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib"),
}
_TRANSLATED = {"host", "port", "search_path", "channel_binding"}
# We have our own time limits and keepalives, always speak UTF-8, and write to one server.
_NOT_NEEDED = {
    *("connect_timeout", "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    *("tcp_user_timeout", "client_encoding", "load_balance_hosts", "fallback_application_name"),
    *("sslcompression", "sslsni", "gssdelegation", "max_protocol_version"),
}
# Demands that asyncpg cannot meet, each with the values that demand nothing.
_UNMET = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir"), ()),
}
# asyncpg reads libpq's other variables itself.
_VARIABLES = {
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "require_auth": "PGREQUIREAUTH",
    "sslrootcert": "PGSSLROOTCERT",
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")


class LibpqSource(Source):
    """``host`` and ``port`` may be lists with commas. ``origin`` says in errors where the parameters came from."""

    def __init__(self, label: str, parameters: Mapping[str, str], origin: str) -> None:
        given = {name: os.environ.get(variable, "") for name, variable in _VARIABLES.items()} | dict(parameters)
        given = {name: value for name, value in given.items() if value}
        _check_names(given, origin)
        places = _places(given.get("host", ""), given.get("port", ""))
        if "sslmode" in given:
            given["sslmode"] = validation.choice(given["sslmode"], "queue_backend: sslmode", _SSL_MODES)
        binding = given.get("channel_binding", "prefer")
        binding = validation.choice(binding, "queue_backend: channel_binding", ("disable", "prefer", "require"))
        self._wants_binding = binding == "require"
        if self._wants_binding:
            if given.get("sslmode") == "disable" or any(host[:1] in ("", "/") for host, _ in places):
                raise ConfigurationError(
                    "queue_backend: channel_binding=require needs TLS, so a host's name and an sslmode other than "
                    "'disable'. Give those, or remove it."
                )
            given.setdefault("sslrootcert", _own_file("root.crt") or "system")
        # Anyone can get a certificate from a public authority, so only the host's name in it proves anything.
        if self._wants_binding or given.get("sslrootcert") == "system":
            given["sslmode"] = "verify-full"
        if len(places) > 1:
            given.setdefault("target_session_attrs", "read-write")
        self.label = label
        self._passed_on = {name: value for name, value in given.items() if name in _PASSED_ON}
        self.hosts = [partial(self._connect, *place) for place in places]
        # Not among the parameters of the connection, where a pooler would refuse it or drop it.
        self.settings = {"search_path": given["search_path"]} if "search_path" in given else {}

    async def _connect(self, host: str, port: int | None) -> Any:
        import asyncpg

        try:
            return await asyncpg.connect(
                f"postgresql://?{urlencode(self._passed_on)}",
                host=host or None,
                port=port,
                ssl=_system_trust(self._passed_on) if self._passed_on.get("sslrootcert") == "system" else None,
                statement_cache_size=500,
                timeout=None,
            )
        except ssl.SSLCertVerificationError as error:
            if not self._wants_binding:
                raise
            raise ConnectionError(
                "channel_binding=require is met by verifying the server's certificate, and that failed: "
                f"{error.verify_message.rstrip('.')}. Name the certificate's authority with sslrootcert="
            ) from None


def _check_names(given: Mapping[str, str], origin: str) -> None:
    for name, value in given.items():
        if name in _UNMET:
            if value.lower() not in _UNMET[name]:
                raise ConfigurationError(
                    f"queue_backend: {origin} sets {name}={brief(value)}, which the queue's driver, asyncpg, "
                    "cannot honour. Give the queue a URL without it, such as one with sslmode=verify-full."
                )
        elif name not in _PASSED_ON | _TRANSLATED | _NOT_NEEDED:
            hint = suggestion(name, _PASSED_ON | _TRANSLATED) or " Give the queue a URL without it."
            raise ConfigurationError(f"queue_backend: {origin}'s parameter {brief(name)} is unknown.{hint}")


def _places(hosts: str, ports: str) -> list[tuple[str, int | None]]:
    """Pair hosts with ports. A host may bring its own, as in ``db:5432`` or ``[::1]:5432``."""
    host_list, port_list = hosts.split(","), ports.split(",")
    if len(port_list) == 1:
        port_list *= len(host_list)
    if len(port_list) != len(host_list):
        raise ConfigurationError("queue_backend: give one port for all hosts, or one for each.")
    places = []
    for written, shared_port in zip(host_list, port_list, strict=True):
        parts = re.fullmatch(r"\[(.+)\](?::(.*))?|([^/:]*):([^:]*)", written.strip())
        host = (parts[1] or parts[3]) if parts else written.strip()
        port = (parts and (parts[2] or parts[4])) or shared_port.strip()
        if port and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65_536):
            raise ConfigurationError("queue_backend: the port must be a number from 1 to 65535.")
        places.append((host, int(port) if port else None))
    return places


def _own_file(name: str) -> str | None:
    """One of the files that libpq reads when no parameter names another."""
    path = Path(os.path.expanduser("~/.postgresql"), name)
    return str(path) if os.access(path, os.R_OK) else None


def _system_trust(given: Mapping[str, str]) -> ssl.SSLContext:
    """Trust the system's authorities. Given a context, asyncpg leaves all other TLS parameters to us."""

    def setting(name: str) -> str | None:
        return given.get(name) or os.environ.get("PG" + name.replace("_", "").upper())

    context = ssl.create_default_context()
    context.set_alpn_protocols(["postgresql"])
    if revoked := setting("sslcrl") or _own_file("root.crl"):
        context.load_verify_locations(revoked)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if certificate := setting("sslcert") or _own_file("postgresql.crt"):
        key = setting("sslkey") or _own_file("postgresql.key")
        context.load_cert_chain(certificate, key, given.get("sslpassword", ""))
    versions = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}
    for name, limit in (("ssl_min_protocol_version", "minimum"), ("ssl_max_protocol_version", "maximum")):
        if version := setting(name):
            known = validation.choice(version, f"queue_backend: {name}", versions)
            setattr(context, f"{limit}_version", versions[known])
    return context
