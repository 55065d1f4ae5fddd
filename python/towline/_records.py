"""Rows of listings, and the states in them."""

import enum
from typing import Any, TypeVar

_State = TypeVar("_State", bound="_JobState")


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

    @classmethod
    def terminal_statuses(cls: type[_State]) -> list[_State]:
        return [state for state in cls if state.is_terminal()]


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
    # No job has it, but programs that map every state name it.
    DEPRECATED_SUBMITTED = "SUBMITTED"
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


def as_records(value: Any) -> Any:
    """JSON with each object, however deep, as a Record."""
    if isinstance(value, dict):
        return Record({name: as_records(own) for name, own in value.items()})
    return [as_records(own) for own in value] if isinstance(value, list) else value
