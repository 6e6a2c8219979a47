"""The routes of the schedule pages: those that read, those that lead to a change, and those that make one."""

from litestar_queues.web.dashboard import schedules

PAGES = {"/schedules": schedules.show_list, "/schedule": schedules.show}
FORMS = {}  # type: ignore[var-annotated]
ACTIONS = {"/schedule/{action:str}": schedules.change}
