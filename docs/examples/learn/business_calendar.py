"""Payroll on the last working day of each month in Munich, and a trial that ends after three reminders."""

import asyncio
from datetime import timedelta

from litestar_queues import current_job, task
from litestar_queues.testing import QueueTester


@task(
    rrule="FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1;BYHOUR=18",
    timezone="Europe/Berlin",
    holidays="DE-BY",
    if_excluded="before",
)
async def run_payroll() -> str:
    return f"Paid on {current_job().scheduled_for:%a %d %B %Y at %H:%M}"


@task
async def remind(customer_id: int) -> str:
    return f"Reminded customer {customer_id}"


async def main() -> None:
    async with QueueTester() as queue:
        await queue.service.register_schedule("trial:42", remind, cron="0 9 * * MON", max_runs=3, args=(42,))
        ran = await queue.advance(timedelta(days=100))
        trial = await queue.service.get_schedule("trial:42")
    assert trial and trial.state == "finished"
    assert sum(job.task_name == "remind" for job in ran) == 3
    print(*(job.result for job in ran), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
