"""``run-job``, ``make-secret`` and ``send-signed``: the commands for deployments with no lasting process."""

import asyncio
import os
from collections.abc import Sequence

import msgspec
import rich_click as click
from litestar import Litestar

from litestar_queues import validation
from litestar_queues.cli.admin import report_maintenance
from litestar_queues.cli.context import (
    Failure,
    WrongUse,
    cli,
    current_app,
    json_option,
    plain_errors,
    plugin_of,
    require_shared_store,
    with_output,
)
from litestar_queues.cli.output import Output
from litestar_queues.cli.process import WorkerProcess
from litestar_queues.cloud.messages import JOB_ID_VARIABLE, MAINTENANCE_PATH, RUN_PATH, MaintenanceMessage, RunMessage
from litestar_queues.config.cloud import secure_url
from litestar_queues.web import signatures
from litestar_queues.worker.callbacks import CallbackHandler
from litestar_queues.worker.maintenance import PHASES, PhaseSummary

SECRET_VARIABLE = "LITESTAR_QUEUES_SIGNING_SECRET"


class _OneJob:
    """Runs a single job. ``WorkerProcess`` starts and stops it as it does a worker."""

    def __init__(self, job_id: int, app: Litestar) -> None:
        self._job_id, self._service, self._app = job_id, plugin_of(app).service, app
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    async def run(self) -> None:
        require_shared_store(self._service)
        callbacks = CallbackHandler(self._service, self._app, as_execution=True)
        if not await callbacks.execute(self._job_id, self._stopping):
            raise Failure(f"Job {self._job_id} was not handed back in time. Maintenance will recover it.")
        job = await self._service.get_job(self._job_id)
        click.echo(f"Job {job.id} is {job.status}." if job else f"There is no job {self._job_id}.")


@cli.command("run-job")
@click.argument("job_id", envvar=JOB_ID_VARIABLE, required=False)
def run_job(job_id: str | None) -> None:
    """Run one job if it is due, as the command of a Cloud Run Job. It exits 0 once any outcome is stored."""
    if job_id is None:
        raise WrongUse(f"Name the job: give its id, or set ${JOB_ID_VARIABLE}.")
    with plain_errors():
        WorkerProcess(app := current_app(), _OneJob(validation.job_id(job_id), app)).run()


@cli.command("make-secret")
@json_option
def make_secret(as_json: bool) -> None:
    """Print a new secret for EndpointConfig(signing_secrets=)."""
    secret = signatures.make_secret()
    click.echo(msgspec.json.encode({"secret": secret}) if as_json else secret)


@cli.command("send-signed")
@click.argument("app_url")
@click.option("--phase", "phases", multiple=True, help="Run only this phase of maintenance. Repeat it, or use commas.")
@click.option("--job", "job_id", help="Run this job instead of maintenance.")
@with_output
def send_signed(output: Output, app_url: str, phases: Sequence[str], job_id: str | None) -> None:
    """Ask the app at APP_URL to run maintenance, or one job.

    The call is signed with $LITESTAR_QUEUES_SIGNING_SECRET, or else with the first of this app's signing secrets.
    """
    import httpx

    if phases and job_id:
        raise WrongUse("Give --phase or --job, not both.")
    wanted = [validation.choice(phase, "A phase", PHASES) for given in phases for phase in given.split(",")]
    job = validation.job_id(job_id) if job_id else None
    body = msgspec.json.encode(MaintenanceMessage(wanted or None) if job is None else RunMessage(job))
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
        output.report({"job_id": job}, f"Job {job_id} was delivered.")
    else:
        report_maintenance(output, summary)


_HINTS = {
    401: "Check the secret, and that the two clocks are within five minutes. The app's log has the reason.",
    404: "Check the URL, and that the app has QueueConfig(endpoints=).",
}


def _secret() -> str:
    endpoints = plugin_of(current_app()).config.endpoints
    if given := validation.words(os.environ.get(SECRET_VARIABLE), SECRET_VARIABLE):
        return given[0]
    if endpoints and endpoints.signing_secrets:
        return endpoints.signing_secrets[0]
    raise WrongUse(f"There is no secret to sign with. Set ${SECRET_VARIABLE}, or EndpointConfig(signing_secrets=).")
