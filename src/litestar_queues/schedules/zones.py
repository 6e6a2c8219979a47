"""Time zones as people name them."""

import re
from datetime import timedelta, tzinfo
from functools import cache
from zoneinfo import available_timezones

from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief, nearest

# Abbreviations with one meaning, in places whose clocks do not change.
_SURE = {
    "z": "UTC",
    "jst": "Asia/Tokyo",
    "kst": "Asia/Seoul",
    "hkt": "Asia/Hong_Kong",
    "sgt": "Asia/Singapore",
    "pkt": "Asia/Karachi",
    "wib": "Asia/Jakarta",
    "msk": "Europe/Moscow",
    "sast": "Africa/Johannesburg",
    "eat": "Africa/Nairobi",
    "wat": "Africa/Lagos",
    "awst": "Australia/Perth",
}
# The others name half of a year, or several places.
_LIKELY = {
    "pst pdt pt pacific": ["America/Los_Angeles"],
    "mdt mt mountain": ["America/Denver"],
    "cst": ["America/Chicago", "Asia/Shanghai"],
    "cdt ct central": ["America/Chicago"],
    "edt et eastern": ["America/New_York"],
    "akst akdt": ["America/Anchorage"],
    "ast adt": ["America/Halifax", "Asia/Riyadh"],
    "nst ndt": ["America/St_Johns"],
    "brt": ["America/Sao_Paulo"],
    "bst": ["Europe/London"],
    "west": ["Europe/Lisbon"],
    "cest mez mesz": ["Europe/Berlin"],
    "eest": ["Europe/Athens"],
    "ist": ["Asia/Kolkata", "Europe/Dublin", "Asia/Jerusalem"],
    "gst": ["Asia/Dubai"],
    "aest aedt": ["Australia/Sydney", "Australia/Brisbane"],
    "acst acdt": ["Australia/Adelaide", "Australia/Darwin"],
    "nzst nzdt": ["Pacific/Auckland"],
}
# By minutes east of UTC. The Etc zones have POSIX's sign, which is the opposite of everyone else's.
_FIXED = {hours * 60: f"Etc/GMT{-hours:+}" if hours else "UTC" for hours in range(-12, 15)} | {
    -570: "Pacific/Marquesas",
    210: "Asia/Tehran",
    270: "Asia/Kabul",
    330: "Asia/Kolkata",
    345: "Asia/Kathmandu",
    390: "Asia/Yangon",
    525: "Australia/Eucla",
    570: "Australia/Darwin",
}
_OFFSET = re.compile(r"(?P<base>utc|gmt)?_?(?P<sign>[+-])_?(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-5][0-9]))?")


def zone_name(value: object) -> str:
    """Return the IANA name of a zone, which may be a ``tzinfo`` of any library, or an offset such as ``UTC+8``."""
    if value == "UTC":
        return "UTC"
    given = _name_of(value) if isinstance(value, tzinfo) else value
    text = given.strip().replace(" ", "_").lower()[:100] if isinstance(given, str) else ""
    if name := zone_names().get(text) or _SURE.get(text) or (text.startswith(("utc", "gmt")) and _at_offset(text)):
        return name
    likely = " or ".join(map(repr, _likely_zones(text)))
    hint = f" Did you mean {likely}?" if likely else ""
    raise ConfigurationError(f"timezone must be an IANA name such as 'Europe/Berlin', not {brief(value)}.{hint}")


def zone_label(name: str) -> str:
    """Return a zone's name for people, who would read ``Etc/GMT-8`` as west of Greenwich."""
    return f"UTC{-int(found[1]):+}" if (found := re.fullmatch(r"Etc/GMT([+-][0-9]+)", name)) else name


def _name_of(zone: tzinfo) -> object:
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo's, and pytz's
        return name
    if path := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.+)'\)", repr(zone)):  # dateutil shows the name only here.
        return path[1]
    offset = None if repr(zone) == "tzlocal()" else zone.utcoffset(None)
    return None if offset is None or offset % timedelta(minutes=1) else _FIXED.get(offset // timedelta(minutes=1))


def _at_offset(text: str) -> str | None:
    if found := _OFFSET.fullmatch(text):
        return _FIXED.get(int(f"{found['sign']}1") * (int(found["hours"]) * 60 + int(found["minutes"] or 0)))
    return None


def _likely_zones(text: str) -> list[str]:
    if _OFFSET.fullmatch(text):
        return [zone_label(name)] if (name := _at_offset(text)) else []
    for abbreviations, zones in _LIKELY.items():
        if text.removesuffix("_time").removesuffix("_standard") in abbreviations.split():
            return zones
    names = zone_names()
    cities = {key.rpartition("/")[2]: name for key, name in sorted(names.items()) if "/" in key and "etc/" not in key}
    by_city = [cities[each] for each in nearest(text.rpartition("/")[2], cities, 0.8)]
    return by_city or [names[each] for each in nearest(text, names, 0.9)]


@cache
def zone_names() -> dict[str, str]:
    """Return the zones by their names in lower case. "localtime" is none: it would differ from machine to machine."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
