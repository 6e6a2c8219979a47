"""A task's ``retry_budget``, which all workers share. It has the last word on a retry that ``tasks.retries`` allows."""

from litestar_queues.jobs.options import Rate
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.store.claiming.rates import lock_windows, save_windows
from litestar_queues.store.jobs.transitions import Follower


class RetryBudgets(Follower):
    """Fails a job whose retry would pass its task's budget."""

    async def overrule(self, outcomes: list[Outcome]) -> list[Outcome]:
        def budget_of(outcome: Outcome) -> Rate | None:
            return outcome.retry_budget if outcome.kind is OutcomeKind.RETRY else None

        windows = await lock_windows(self.db, "retries", {each.job.task_name for each in outcomes if budget_of(each)})
        decided = []
        for outcome in outcomes:
            if budget := budget_of(outcome):
                window = windows[outcome.job.task_name]
                if window.room(budget) > 0:
                    window.spend(budget)
                else:
                    why = f"not retried: the retry budget of {budget} is spent"
                    outcome = outcome.turned_into(OutcomeKind.FAILED, why)
            decided.append(outcome)
        await save_windows(self.db, "retries", windows.values())
        return decided
