import base64
from datetime import timedelta

import pytest

from litestar_queues import CloudRunJobsConfig, CloudTasksConfig, ConfigurationError, EndpointConfig, make_secret
from tests.cloud.stand_in import INVOKER, QUEUE, RUN_JOB

TASKS = {"queue_path": QUEUE, "service_url": "https://shop.example", "service_account": INVOKER}


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"queue_path": "jobs"}, "projects/PROJECT/locations/REGION/queues/QUEUE"),
        ({"queue_path": "projects/shop/queues/jobs"}, "projects/PROJECT/locations/REGION/queues/QUEUE"),
        ({"queue_path": QUEUE + "_1"}, "queue_path must look like"),
        ({"queue_path": RUN_JOB}, "queue_path must look like"),
        ({"queue_path": None}, "got None"),
        ({"queue_paths": {"mail": "mail"}}, r"queue_paths\['mail'\]"),
        ({"service_url": "shop.example"}, "must begin with https://"),
        ({"service_url": "http://shop.example"}, "must begin with https://"),
        ({"service_url": "https://shop.example:port"}, "not a URL"),
        ({"service_url": "https://shop.example/?a=1"}, "no user, password, query"),
        ({"service_url": "https://shop.example/_queues/run"}, "before /_queues"),
        ({"service_account": "invoker"}, "NAME@PROJECT"),
        ({"dispatch_deadline": 14}, "from 15 to 1800"),
        ({"dispatch_deadline": timedelta(hours=1)}, "CloudRunJobsConfig"),
        ({"maintenance_interval": 1}, "maintenance_interval must be from 10"),
        ({"token_provider": "a-token"}, "must be a function"),
        ({"cloud_run_jobs": CloudRunJobsConfig(RUN_JOB)}, "names no queue"),
    ],
)
def test_cloud_tasks_settings_that_cannot_work_are_refused(change, remedy):
    with pytest.raises(ConfigurationError, match=remedy):
        CloudTasksConfig(**TASKS | change)


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"job_path": "long-work"}, "projects/PROJECT/locations/REGION/jobs/JOB"),
        ({"longest_execution": timedelta(days=8)}, "longest_execution must be from"),
        ({"starts_per_minute": 0}, "from 1 to"),
    ],
)
def test_cloud_run_settings_that_cannot_work_are_refused(change, remedy):
    with pytest.raises(ConfigurationError, match=remedy):
        CloudRunJobsConfig(**{"job_path": RUN_JOB} | change)


def test_settings_are_read_as_people_paste_them():
    pasted = CloudTasksConfig(f"/{QUEUE}/\n", " https://shop.example/ ", f"serviceAccount:{INVOKER.upper()}")
    assert pasted == CloudTasksConfig(**TASKS)
    assert CloudTasksConfig(QUEUE, "https://shop.example/api/", INVOKER).audience == "https://shop.example"

    old, new = make_secret(), make_secret()
    for secrets in (f"{old}, {new}\n", [old, f" {new}"], [old, "", new]):
        assert EndpointConfig(signing_secrets=secrets).signing_secrets == (old, new)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({}, "signing_secrets=.*service_accounts="),
        ({"signing_secrets": [""]}, "no way to tell who is calling"),
        ({"signing_secrets": [None]}, "environment variable unset"),
        ({"service_accounts": [INVOKER]}, "Set audience="),
        ({"audience": "https://shop.example", "signing_secrets": make_secret()}, "list the accounts"),
        ({"service_accounts": "*", "audience": "https://shop.example"}, "NAME@PROJECT"),
        ({"signing_secrets": make_secret(), "trust_cloud_run_iam": "false"}, "True or False"),
    ],
)
def test_endpoints_that_would_admit_nobody_or_anybody_are_refused(settings, remedy):
    with pytest.raises(ConfigurationError, match=remedy):
        EndpointConfig(**settings)


@pytest.mark.parametrize(
    "secret", ["hunter22", "whsec_" + base64.b64encode(b"k" * 23).decode(), "correct-horse-battery-staple-and-more!"]
)
def test_a_weak_secret_is_refused_without_being_repeated(secret):
    with pytest.raises(ConfigurationError, match="make-secret") as refusal:
        EndpointConfig(signing_secrets=[make_secret(), secret])
    assert secret not in str(refusal.value)


def test_secrets_stay_out_of_reprs():
    secret = make_secret()
    assert secret.removeprefix("whsec_") not in repr(EndpointConfig(signing_secrets=secret))
