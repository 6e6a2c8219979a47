"""What the queue raises."""


class QueueError(Exception):
    """The base of every error that the queue raises."""


class ConfigurationError(QueueError, ValueError):
    """A setting, an option or a name is wrong."""


class PayloadError(QueueError, TypeError, ValueError):
    """Arguments, metadata or a result do not fit their types, or cannot be stored unchanged."""


class UnknownTaskError(QueueError, LookupError, ValueError):
    """No task has this name."""


class UnknownScheduleError(QueueError, LookupError, ValueError):
    """No schedule has this name."""


class WorkflowError(QueueError):
    """A workflow broke one of its rules, or passed a limit."""


class StoreError(QueueError):
    """The database could not be reached, or refused the work."""


class StoreBusyError(StoreError):
    """Another transaction held a lock for too long. Nothing was written."""


class StoreRefusedError(StoreError):
    """The database answered, and rejected a statement or its values. Other statements may still succeed."""


class SchemaError(StoreError):
    """The database's schema is one that this version cannot use."""
