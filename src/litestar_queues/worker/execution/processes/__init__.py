"""Child processes for tasks with ``executor="process"``.

In the worker, ``pool`` gives each attempt a ``child``, which is a process ``group`` and a socket. At the other end runs
``main``, whose ``link`` carries ``messages`` back: logs, progress, calls of the ``remote_service``, and the outcome.
"""
