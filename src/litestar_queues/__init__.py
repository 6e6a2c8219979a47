"""Durable background tasks and recurring schedules for Litestar."""

from litestar_queues.collector import collector_paused

with collector_paused():
    from litestar_queues.config.cloud import CloudRunJobsConfig, CloudTasksConfig, EndpointConfig
    from litestar_queues.config.dashboard import DashboardConfig
    from litestar_queues.config.monitoring import AttemptHook, MetricsConfig, TracingConfig
    from litestar_queues.config.queue import QueueConfig, RetentionConfig, WorkerConfig
    from litestar_queues.encoding.needs import INJECTED
    from litestar_queues.errors import (
        ConfigurationError,
        PayloadError,
        QueueError,
        SchemaError,
        StoreBusyError,
        StoreError,
        StoreRefusedError,
        UnknownScheduleError,
        UnknownTaskError,
        WorkflowError,
    )
    from litestar_queues.jobs.journal import Wait
    from litestar_queues.jobs.partitions import Partition
    from litestar_queues.jobs.records import JobPage, QueuedTaskRecord
    from litestar_queues.jobs.reports import (
        FailureGroup,
        PartitionStatistics,
        Reason,
        ReasonKind,
        Statistics,
        TaskStatistics,
    )
    from litestar_queues.jobs.results import TaskResult
    from litestar_queues.jobs.schedule_reports import ScheduleInfo, ScheduleState
    from litestar_queues.jobs.selections import Changes, Selection
    from litestar_queues.jobs.states import JobStatus
    from litestar_queues.jobs.steps import StepPage, StepRecord
    from litestar_queues.observability.logs import JobLogFilter, job_log_fields, log_attempts
    from litestar_queues.observability.problems import HealthReport, Problem, ProblemKind
    from litestar_queues.plugin import QueuePlugin
    from litestar_queues.schedules.config import ScheduleConfig
    from litestar_queues.service import QueueService
    from litestar_queues.store.db.tables import include_name
    from litestar_queues.tasks.context import JobContext, current_job
    from litestar_queues.tasks.definition import Task, task
    from litestar_queues.tasks.exceptions import ChildFailed, Fail, Retry, Snooze, StepFailed
    from litestar_queues.web.events import job_events
    from litestar_queues.web.signatures import make_secret, signed_headers
    from litestar_queues.worker.maintenance import PhaseSummary, QueueMaintenanceService
    from litestar_queues.worker.worker import Worker
    from litestar_queues.workflows.steps import Step, step

__all__ = [
    "INJECTED",
    "AttemptHook",
    "Changes",
    "ChildFailed",
    "CloudRunJobsConfig",
    "CloudTasksConfig",
    "ConfigurationError",
    "DashboardConfig",
    "EndpointConfig",
    "Fail",
    "FailureGroup",
    "HealthReport",
    "JobContext",
    "JobLogFilter",
    "JobPage",
    "JobStatus",
    "MetricsConfig",
    "Partition",
    "PartitionStatistics",
    "PayloadError",
    "PhaseSummary",
    "Problem",
    "ProblemKind",
    "QueueConfig",
    "QueueError",
    "QueueMaintenanceService",
    "QueuePlugin",
    "QueueService",
    "QueuedTaskRecord",
    "Reason",
    "ReasonKind",
    "RetentionConfig",
    "Retry",
    "ScheduleConfig",
    "ScheduleInfo",
    "ScheduleState",
    "SchemaError",
    "Selection",
    "Snooze",
    "Statistics",
    "Step",
    "StepFailed",
    "StepPage",
    "StepRecord",
    "StoreBusyError",
    "StoreError",
    "StoreRefusedError",
    "Task",
    "TaskResult",
    "TaskStatistics",
    "TracingConfig",
    "UnknownScheduleError",
    "UnknownTaskError",
    "Wait",
    "Worker",
    "WorkerConfig",
    "WorkflowError",
    "current_job",
    "include_name",
    "job_events",
    "job_log_fields",
    "log_attempts",
    "make_secret",
    "signed_headers",
    "step",
    "task",
]
