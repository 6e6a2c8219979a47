from datetime import date

from benchmarks.adapters import ours


class Queue(ours.Queue):
    """Our queue with recurrence rules in place of cron, from a start 50 years ago."""

    def timing(self, daily):
        rule = f"FREQ=DAILY;BYHOUR={daily.hour};BYMINUTE={daily.minute};BYSECOND={daily.second}"
        return {"rrule": rule, "start_at": date(1977, 1, 1)}
