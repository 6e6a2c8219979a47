"""An Alembic plugin that keeps the queue's tables out of an app's autogenerate.

Alembic loads it through an entry point whenever it is imported itself. It stands outside ``litestar_queues`` so that
neither import pays for the other, and neither can meet the other half done.
"""

from typing import TYPE_CHECKING, Any

from alembic.util import DispatchPriority, PriorityDispatchResult

if TYPE_CHECKING:
    from alembic.autogenerate.api import AutogenContext
    from alembic.operations.ops import UpgradeOps
    from alembic.runtime.plugins import Plugin

_PREFIX = "litestar_queues_"


def setup(plugin: "Plugin") -> None:
    plugin.add_autogenerate_comparator(_hide_queue_tables, "autogenerate", priority=DispatchPriority.FIRST)


def _hide_queue_tables(context: "AutogenContext", operations: "UpgradeOps") -> PriorityDispatchResult:
    """Filter by name. Removing the operations afterwards would still log each table as removed."""
    apps_filters = context.run_name_filters
    apps_tables = {table.name for table in context.table_key_to_table.values()}

    def run_name_filters(name: str | None, type_: Any, parent_names: Any) -> bool:
        is_ours = type_ == "table" and str(name).startswith(_PREFIX) and name not in apps_tables
        return not is_ours and apps_filters(name, type_, parent_names)

    context.run_name_filters = run_name_filters  # type: ignore[method-assign]
    return PriorityDispatchResult.CONTINUE
