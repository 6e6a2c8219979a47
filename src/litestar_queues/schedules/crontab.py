"""Reading a crontab, and writing the tasks that take its place."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import printable
from litestar_queues.schedules.config import ScheduleConfig
from litestar_queues.schedules.cron_syntax import FIELDS, Mistake, as_rule
from litestar_queues.schedules.zones import zone_name

_VARIABLE = re.compile(r"(?:export\s+)?(?P<name>[A-Za-z_]\w*)\s*=\s*(?P<quote>[\"']?)(?P<value>.*?)(?P=quote)")
_ENTRY = re.compile(r"-?(?P<timing>@\S+|(?:\S+\s+){4}\S+)\s+(?P<command>.+)")
_SIXTH_FIELD = re.compile(r"(?:[0-9*?][0-9*?,/#L-]*|(?:SUN|MON|TUE|WED|THU|FRI|SAT)[A-Z0-9,/#-]*)\s")
_WRAPPERS = re.compile(r"(?:python|php|node|ruby|perl)[0-9.]*|(?:ba|z)?sh|env|nice|sudo|flock|timeout|manage|artisan")


@dataclass
class CrontabEntry:
    """A line that is no comment and no variable.

    Attributes:
        line: Its number, from 1.
        options: The options of ``@task`` that mean the same; empty if there are none.
        warnings: How it differs here, or why it cannot be converted.
    """

    line: int
    text: str
    name: str = ""
    options: dict[str, str] = field(default_factory=dict)
    description: str | None = None
    comments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Crontab:
    entries: list[CrontabEntry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_python(self) -> str:
        head = "\n".join([*map(_comment, self.notes), "from litestar_queues import task"])
        return "\n\n\n".join([head, *map(_as_python, self.entries)])


def read_crontab(text: str, timezone: str | None = None, *, has_users: bool = False) -> Crontab:
    """``timezone`` is that of the machine on which it ran. ``has_users`` is for the format of ``/etc/crontab``."""
    crontab, zone = Crontab(), zone_name(timezone) if timezone else None
    variables: dict[str, str] = {}
    comments: list[str] = []
    lacks_zone = False
    for number, line in enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))), 1):
        if line.startswith("#"):
            comments.append(line.lstrip("# \t"))
            continue
        if variable := _VARIABLE.fullmatch(line):
            variables[variable["name"]] = variable["value"]
        elif line:
            entry = CrontabEntry(number, line, comments=list(filter(None, comments)))
            try:
                _convert(entry, variables.get("CRON_TZ") or zone, variables.get("TZ"), has_users)
            except ConfigurationError as error:
                entry.warnings.append(f"Not converted. {error}")
            lacks_zone |= bool(entry.options) and "timezone" not in entry.options
            crontab.entries.append(entry)
        comments = []
    _make_names_unique(crontab.entries)
    if lacks_zone:
        crontab.notes.append("Cron used its machine's zone, and a task with no timezone= uses UTC. See --timezone.")
    if others := sorted(variables.keys() - {"CRON_TZ"}):
        crontab.notes.append(f"The crontab sets {', '.join(others)}. Tasks see only their worker's environment.")
    return crontab


def _convert(entry: CrontabEntry, zone: str | None, zone_of_commands: str | None, has_users: bool) -> None:
    found = _ENTRY.fullmatch(entry.text)
    if not found:
        raise ConfigurationError("A line needs five fields or a nickname, and then a command.")
    cron, command = " ".join(found["timing"].split()), found["command"]
    if cron.lower() == "@reboot":
        raise ConfigurationError("@reboot is no schedule. Enqueue the task from the app's on_startup.")
    if not cron.startswith("@") and (sixth := _SIXTH_FIELD.match(command)):
        cron = f"{cron} {sixth[0].strip()}"
    timezone = zone_name(zone or "UTC")
    config = ScheduleConfig(task_name="-", cron=cron, timezone=timezone)
    options = {"cron": cron}
    if not cron.startswith("@"):
        fields = cron.lower().split()
        if "*" not in fields[2::2] and "?" not in fields[2::2] and any(each[0] == "*" for each in fields[2::2]):
            options = {"rrule": as_rule(fields)}
            config = ScheduleConfig(task_name="-", rrule=options["rrule"], timezone=timezone)
            entry.warnings.append(
                "Where a day field begins with *, cron needs both day fields to match. In cron= either is enough, "
                "so this is a rule."
            )
        if _has_backward_range(fields):
            entry.warnings.append("A backward range wraps round here. Vixie cron and its heirs match nothing with it.")
    if zone_of_commands and zone_of_commands != zone:
        entry.warnings.append("On Linux TZ does not set the zone of the times, and is not used here. CRON_TZ does.")
    if re.search(r"(?<!\\)%", command):
        entry.warnings.append("Cron ends a command at its first %, and gives it the rest as input.")
    entry.options, entry.description = options | ({"timezone": timezone} if zone else {}), config.describe()
    entry.name = _function_name(command.split(maxsplit=1)[-1] if has_users else command)


def _has_backward_range(fields: list[str]) -> bool:
    for kind, text in zip(FIELDS, fields, strict=True):
        for first, last in re.findall(r"(\w+)-(\w+)", text):
            with suppress(Mistake):
                if kind.number(last) < kind.number(first) and not (kind.wraps_at and kind.number(last) == 0):
                    return True
    return False


def _function_name(command: str) -> str:
    """Name a task after the first word of its command that is no interpreter, option or change of directory."""
    for word in re.sub(r"^cd\s+\S+\s*(&&|;)", "", command).split():
        stem = word.strip("\"'()").rpartition("/")[2].partition(".")[0].lower()
        if re.fullmatch(r"[a-z][a-z0-9_:-]*", stem) and not _WRAPPERS.fullmatch(stem):
            return "run_" + re.sub("[:-]", "_", re.sub("^run[_-]", "", stem))
    return "run_command"


def _make_names_unique(entries: list[CrontabEntry]) -> None:
    taken: set[str] = set()
    for entry in entries:
        while entry.name and entry.name in taken:
            entry.name += f"_{entry.line}"
        taken.add(entry.name)


def _as_python(entry: CrontabEntry) -> str:
    lines = [*entry.comments, f"Line {entry.line}: {entry.text}", *(f"CHECK: {each}" for each in entry.warnings)]
    code = list(map(_comment, lines))
    if entry.options:
        options = ", ".join(f"{name}={json.dumps(value)}" for name, value in entry.options.items())
        code += [f"@task({options})", f"def {entry.name}() -> None:", f'    """{entry.description}."""']
        code.append("    raise NotImplementedError")
    return "\n".join(code)


def _comment(text: str) -> str:
    return f"# {printable(' '.join(text.split()))}"
