"""What the daemon's errors become. Each reads as the CLI would print it."""

from collections.abc import Sequence


class TowlineError(Exception):
    """Something failed. `hint` is the next step, if there is one."""

    def __init__(self, message: str, details: Sequence[str] = (), hint: str | None = None) -> None:
        super().__init__(message, details, hint)
        self.message, self.details, self.hint = message, list(details), hint

    def __str__(self) -> str:
        hint = [f"hint: {self.hint}"] if self.hint else []
        return "\n".join([self.message, *(f"  {line}" for line in self.details), *hint])


class UsageError(TowlineError, ValueError):
    """An argument is wrong."""


class InvalidClusterNameError(UsageError):
    """That cannot be an allocation's name."""


class NotSupportedError(UsageError):
    """Slurm has no such feature."""


class NoAnswerError(TowlineError):
    """The site or the daemon was silent, so what was asked may or may not have happened."""


class NoSuchJobError(TowlineError):
    """No job has that id or name."""


class ClusterDoesNotExist(TowlineError, ValueError):
    """No allocation has that name."""


class ClusterNotUpError(TowlineError):
    """The allocation holds no nodes."""


class ResourcesUnavailableError(TowlineError):
    """No site can run the task."""


class WorkerError(TowlineError):
    """An Executor's call has no outcome, because its worker died or none could start."""


class PythonVersionError(TowlineError):
    """The cluster's Python could not load functions that this one has pickled."""


class RemoteError(TowlineError):
    """Stands for a call's exception that could not be rebuilt on this computer."""


class RemoteTraceback(Exception):
    """The `__cause__` of a call's exception. Its text is the traceback on the cluster."""
