"""The command's exit statuses."""

from exserve.errors import ConfigError, ExserveError

FAILED = 1
MISUSED = 2
"""typer's own, too."""
UNWELL = 3
"""The command did its work, and found a fault."""
INTERRUPTED = 130


class UsageError(ConfigError):
    """A flag's value is of the wrong kind, as opposed to out of range."""


def status_of(error: ExserveError) -> int:
    return MISUSED if isinstance(error, UsageError) else FAILED
