"""The cause of a failure: its error without the parts that differ from job to job."""

import re
from functools import lru_cache

from litestar_queues.encoding.masking import masked

ANY = "*"
_LONGEST = 200
_LINE_END = re.compile("[\x00-\x1f\x7f-\x9f]")
_PART = re.compile(
    r"""
    # These tell causes apart: the exception's class, a URL's host, an errno and an HTTP status.
    (?P<kept>
        ^\w+(?=:|$)
      | \[Errno\ -?\d+\]
      | (?: (?<=:\ ) | \b(?i:https?|status|code|error|returned|answered)[ :='"]{1,3} ) [45]\d\d\b(?![.-]\w)
      | \b[45]\d\d(?=\ [A-Z][a-z])
    )
    | (?P<host>\b\w+://[^\s/?\#'"]+) [^\s'"]*
    | (?<![\w.+-]) [\w.+-]+@[\w-]+(?:\.[\w-]+)+
    | (?<![\w/-]) [\w/-]*\d[\w/-]* (?:[.:,]\d[\w-]*)*
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def cause_of(error: str) -> str:
    """Return an error's first line, masked, with a ``*`` for each number, id, e-mail address and path of a URL."""
    line = _LINE_END.split(masked(error), maxsplit=1)[0][: 2 * _LONGEST]
    return _PART.sub(_in_general, line)[:_LONGEST].strip() or ANY


def _in_general(found: re.Match[str]) -> str:
    return found["kept"] or f"{found['host'] or ''}{ANY}"
