"""The schedules of this Celery app:

app.conf.timezone = "Europe/London"
app.conf.beat_schedule = {
    "poll": {"task": "poll_feeds", "schedule": 30.0},
    "digest-en": {"task": "send_digest", "schedule": crontab(minute=30, hour=7, day_of_week="mon"), "args": ["en"]},
    "digest-de": {"task": "send_digest", "schedule": crontab(minute=30, hour=6, day_of_week="mon"), "args": ["de"]},
}
"""

import asyncio

from litestar import Litestar

from litestar_queues import QueueConfig, QueuePlugin, task


@task(interval=30)
def poll_feeds() -> None: ...


@task(retries=3)
def send_digest(language: str) -> None: ...


async def register_digests() -> None:
    """A decorator holds one schedule. Register the others, which is safe to repeat at each start."""
    for language, cron in {"en": "30 7 * * MON", "de": "30 6 * * MON"}.items():
        await queue.service.register_schedule(
            f"digest-{language}", send_digest, cron=cron, timezone="Europe/London", args=(language,)
        )


queue = QueuePlugin(QueueConfig(queue_backend="memory"))
app = Litestar(on_startup=[register_digests], plugins=[queue])


async def main() -> None:
    async with app.lifespan():
        schedules = {each.name: each.describe() for each in await queue.service.list_schedules()}
    assert schedules == {
        "digest-de": "At 06:30, only on Monday (Europe/London)",
        "digest-en": "At 07:30, only on Monday (Europe/London)",
        "poll_feeds": "Every 30 seconds",
    }
    print(schedules)


if __name__ == "__main__":
    asyncio.run(main())
