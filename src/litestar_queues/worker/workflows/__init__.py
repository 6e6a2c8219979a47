"""Running a workflow: replaying its journal, doing what is new, and suspending it when it can only wait."""
