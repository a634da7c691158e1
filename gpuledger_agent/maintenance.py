"""Whether the poll that is being answered says that this node is in maintenance.

Every poll carries the flag and nothing is stored, so the agent resumes at the first poll without
it.
"""

from contextvars import ContextVar

IN_MAINTENANCE = ContextVar("in_maintenance", default=False)
