"""What commands print: tables and sentences for people, or one JSON document for programs."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import TextIO

import msgspec
from rich import box
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from litestar_queues.formatting import as_json, printable

_WIDTH_OF_A_PIPE = 1000
_STYLES = {
    **dict.fromkeys(("completed", "active", "done"), "green"),
    **dict.fromkeys(("failed", "unreadable", "failing"), "red"),
    **dict.fromkeys(("paused", "orphaned", "overdue", "cancelled", "expired", "unfinished"), "yellow"),
    "running": "cyan",
}


class Output:
    """A command's standard output."""

    def __init__(self, stream: TextIO, *, as_json: bool) -> None:
        self._stream = stream
        self._as_json = as_json

    def report(self, data: object, *shown: RenderableType | None) -> None:
        """Print ``data`` under ``--json``, and otherwise each of ``shown``. Strings are never read as markup."""
        if self._as_json:  # A count that stopped at its cap is a subclass of int.
            print(as_json(msgspec.to_builtins(data, enc_hook=int)), file=self._stream)
        else:
            console = Console(file=self._stream, width=None if self._stream.isatty() else _WIDTH_OF_A_PIPE)
            with console.capture() as rendered:
                for each in filter(None, shown):
                    console.print(lines(each) if isinstance(each, str) else each)
            for line in rendered.get().splitlines():
                print(line.rstrip(), file=self._stream)
        self._stream.flush()


@contextmanager
def own_output(*, as_json: bool) -> Iterator[Output]:
    """Keep standard output for the command's report. What the app prints or logs there goes to standard error."""
    stream: TextIO = sys.stdout
    if sys.__stdout__ and stream is sys.__stdout__:
        # Log handlers hold the stream itself, and may write from a thread after the command has ended.
        stream.flush()
        stream = os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="backslashreplace")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with redirect_stdout(sys.stderr):
        yield Output(stream, as_json=as_json)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a bar where standard error is a terminal, and give the function that advances it."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total))


def table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    columns = (Column(heading, overflow="fold") for heading in headings)
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        made.add_row(*map(_cell, row))
    return made


def details(fields: Mapping[str, object]) -> Table:
    """Return labelled values, one to a line, leaving out those that are ``None``."""
    made = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in fields.items():
        if value is not None:
            made.add_row(label, _cell(value))
    return made


def lines(text: str) -> Text:
    """Return text that keeps its line breaks and has no other effect on a terminal."""
    return Text("\n".join(map(printable, text.split("\n"))))


def state(word: str) -> Text:
    return Text(str(word), style=_STYLES.get(word, ""))


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else Text("" if value is None else printable(str(value)))
