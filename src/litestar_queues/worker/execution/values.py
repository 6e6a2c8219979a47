"""An attempt's arguments on their way in, and its result on the way out."""

import logging
from typing import Any

import msgspec

from litestar_queues.errors import PayloadError
from litestar_queues.observability.logs import log_job
from litestar_queues.tasks.retries import NonRetryable
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.execution.failures import Unfit

logger = logging.getLogger(__name__)


def decode_arguments(attempt: Attempt) -> tuple[list[Any], dict[str, Any]]:
    try:
        return attempt.task.signature.decode_whole(attempt.job.payload)
    except PayloadError as error:
        raise Unfit from error
    except msgspec.DecodeError as error:
        raise NonRetryable from error


def encode_result(attempt: Attempt, result: object) -> str | None:
    stored, why_not = attempt.task.signature.result.keep(result)
    if why_not:
        log_job(logger.error, attempt.job, "completed, but its result was not kept. %s", why_not)
    return stored
