"""Rows of listings, and the states in them."""

import enum
from typing import Any


class Record(dict[str, Any]):
    """A row of `-o json`, read as `row["status"]` or `row.status`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no field {name!r}; there are {', '.join(self)}") from None


class StatusRefreshMode(str, enum.Enum):
    NONE = "NONE"
    AUTO = "AUTO"
    FORCE = "FORCE"


class ClusterStatus(str, enum.Enum):
    INIT = "INIT"
    UP = "UP"
    STOPPED = "STOPPED"


class _JobState(str, enum.Enum):
    def is_failed(self) -> bool:
        return self.name.startswith("FAILED")

    def is_terminal(self) -> bool:
        return self.is_failed() or self.name in ("SUCCEEDED", "CANCELLED")


class JobStatus(_JobState):
    INIT = "INIT"
    PENDING = "PENDING"
    SETTING_UP = "SETTING_UP"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    FAILED_SETUP = "FAILED_SETUP"
    FAILED_DRIVER = "FAILED_DRIVER"
    CANCELLED = "CANCELLED"


class ManagedJobStatus(_JobState):
    PENDING = "PENDING"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    WINDING_DOWN = "WINDING_DOWN"
    RECOVERING = "RECOVERING"
    CANCELLING = "CANCELLING"
    SUCCEEDED = "SUCCEEDED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"
    FAILED_SETUP = "FAILED_SETUP"
    FAILED_PRECHECKS = "FAILED_PRECHECKS"
    FAILED_NO_RESOURCE = "FAILED_NO_RESOURCE"
    FAILED_CONTROLLER = "FAILED_CONTROLLER"


def records(rows: list[dict[str, Any]], state: type[enum.Enum]) -> list[Record]:
    return [Record(row, status=state(row["status"])) for row in rows]
