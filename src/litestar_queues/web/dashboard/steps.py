"""A workflow's timeline. Places are percentages of the time from the first step shown to the end of the last."""

from datetime import datetime

from litestar_queues.jobs.steps import StepPage, StepRecord

_THINNEST = 0.6


def bars(steps: StepPage, until: datetime) -> list[tuple[StepRecord, float, float]]:
    """Return each step with its left edge and its width. An open step reaches to ``until``."""
    spans = [(each.started_at or until, each.finished_at or until) for each in steps]
    first = min(start for start, _ in spans)
    whole = max((end - first).total_seconds() for _, end in spans) or 1

    def place(time: datetime) -> float:
        return round((time - first).total_seconds() / whole * (100 - _THINNEST), 2)

    return [
        (step, place(start), max(place(end) - place(start), _THINNEST))
        for step, (start, end) in zip(steps, spans, strict=True)
    ]
