from benchmarks.adapters import ours


class Queue(ours.Queue):
    """Our queue with schedules that are registered at run time, all of one task."""

    def scheduled_tasks(self):
        return []

    async def declare_schedules(self):
        schedules = {
            f"scheduled_{position}": {"cron": daily.cron, "timezone": daily.timezone, "args": (position,)}
            for position, daily in enumerate(self.schedules)
        }
        await self.service.register_schedules(self.noop, schedules)
