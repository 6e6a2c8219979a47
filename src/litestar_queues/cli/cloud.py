"""``run-job``, ``make-secret`` and ``send-signed``: the commands for deployments with no lasting process."""

import asyncio
import os
import signal
from collections.abc import Sequence
from functools import partial

import msgspec
import rich_click as click
from litestar import Litestar

from litestar_queues import validation
from litestar_queues.cli.admin import report_maintenance
from litestar_queues.cli.context import (
    Failure,
    WrongUse,
    current_app,
    json_option,
    plain_errors,
    plugin_of,
    require_shared_store,
)
from litestar_queues.cli.output import own_output
from litestar_queues.cli.process import WorkerProcess
from litestar_queues.cloud.messages import JOB_ID_VARIABLE, MAINTENANCE_PATH, RUN_PATH, MaintenanceMessage, RunMessage
from litestar_queues.config.cloud import secure_url
from litestar_queues.service import QueueService
from litestar_queues.web import signatures
from litestar_queues.worker.callbacks import CallbackHandler
from litestar_queues.worker.maintenance import PHASES, PhaseSummary

SECRET_VARIABLE = "LITESTAR_QUEUES_SIGNING_SECRET"
# Cloud Run kills a container 10 s after SIGTERM, and releasing a job takes a call to Google.
_LONGEST_GRACE = 5.0


class _OneJob:
    """Stands in a worker's place, for a single job."""

    def __init__(self, job_id: int, service: QueueService, *, app: Litestar) -> None:
        self._job_id, self._service, self._app = job_id, service, app
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    def _hold_lease(self, seconds: float) -> None:
        heartbeat = self._service.store.heartbeat
        heartbeat.least_lease = seconds
        self._renewing = asyncio.create_task(heartbeat.renew_now())

    async def run(self) -> None:
        require_shared_store(self._service)
        # Cloud Run sends these around moving a task to another machine. It goes on there, with its connections cut.
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTSTP, self._hold_lease, self._service.config.worker.longest_stall)
        loop.add_signal_handler(signal.SIGCONT, self._hold_lease, 0)
        callbacks = CallbackHandler(self._service, self._app, as_execution=True)
        delivery = asyncio.create_task(callbacks.deliver(self._job_id))
        delivery.add_done_callback(lambda _: self.stop())
        await asyncio.sleep(0)  # The delivery is now open, so closing waits for it.
        await self._stopping.wait()
        grace = self._service.config.worker.shutdown_grace
        await callbacks.close(min(grace, _LONGEST_GRACE))
        await asyncio.wait([delivery])
        if delivery.cancelled():
            raise Failure(f"Job {self._job_id} was not handed back in time. Maintenance will recover it.")
        delivery.result()
        job = await self._service.get_job(self._job_id)
        click.echo(f"Job {job.id} is {job.status}." if job else f"There is no job {self._job_id}.")


@click.command("run-job")
@click.argument("job_id", envvar=JOB_ID_VARIABLE, required=False)
def run_job(job_id: str | None) -> None:
    """Run one job if it is due, as the command of a Cloud Run Job. It exits 0 once any outcome is stored."""
    if job_id is None:
        raise WrongUse(f"Name the job: give its id, or set ${JOB_ID_VARIABLE}.")
    with plain_errors():
        WorkerProcess(current_app(), partial(_OneJob, validation.job_id(job_id))).run()


@click.command("make-secret")
@json_option
def make_secret(as_json: bool) -> None:
    """Print a new secret for EndpointConfig(signing_secrets=)."""
    secret = signatures.make_secret()
    click.echo(msgspec.json.encode({"secret": secret}) if as_json else secret)


@click.command("send-signed")
@click.argument("app_url")
@click.option("--phase", "phases", multiple=True, help="Run only this phase of maintenance. Repeat it, or use commas.")
@click.option("--job", "job_id", help="Run this job instead of maintenance.")
@json_option
def send_signed(app_url: str, phases: Sequence[str], job_id: str | None, as_json: bool) -> None:
    """Ask the app at APP_URL to run maintenance, or one job.

    The call is signed with $LITESTAR_QUEUES_SIGNING_SECRET, or else with the first of this app's signing secrets.
    """
    import httpx

    if phases and job_id:
        raise WrongUse("Give --phase or --job, not both.")
    with plain_errors(), own_output(as_json=as_json) as output:
        wanted = [validation.choice(phase, "A phase", PHASES) for given in phases for phase in given.split(",")]
        body = msgspec.json.encode(
            RunMessage(validation.job_id(job_id)) if job_id else MaintenanceMessage(wanted or None)
        )
        base = secure_url(app_url, "APP_URL").removesuffix(MAINTENANCE_PATH).removesuffix(RUN_PATH)
        url = base + (RUN_PATH if job_id else MAINTENANCE_PATH)
        headers = signatures.signed_headers(_secret(), body)
        try:
            response = httpx.post(url, content=body, headers=headers, timeout=httpx.Timeout(3600, connect=10))
            status = response.status_code
            if status != (204 if job_id else 200):
                raise Failure(f"{url} answered {status}. {_HINTS.get(status) or response.text[:1000]}")
            summary = msgspec.json.decode(response.content or b"{}", type=dict[str, PhaseSummary])
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise Failure(f"{url} gave no answer that a queue's endpoint would: {error}") from None
        if job_id:
            output.report({"job_id": validation.job_id(job_id)}, f"Job {job_id} was delivered.")
        else:
            report_maintenance(output, summary)


_HINTS = {
    401: "Check the secret, and that the two clocks are within five minutes. The app's log has the reason.",
    404: "Check the URL, and that the app has QueueConfig(endpoints=).",
}


def _secret() -> str:
    endpoints = plugin_of(current_app()).config.endpoints
    for secret in (os.environ.get(SECRET_VARIABLE, "").strip(), *(endpoints.signing_secrets if endpoints else ())):
        if secret:
            return secret.replace(",", " ").split()[0]
    raise WrongUse(f"There is no secret to sign with. Set ${SECRET_VARIABLE}, or EndpointConfig(signing_secrets=).")
