"""A store on the site or a bucket, for `Task.set_storage_mounts`."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from towline._arguments import Path
from towline.exceptions import UsageError

__all__ = ["Storage", "StorageMode", "StoreType"]


class StorageMode(str, enum.Enum):
    MOUNT = "MOUNT"
    COPY = "COPY"
    MOUNT_CACHED = "MOUNT_CACHED"


class StoreType(str, enum.Enum):
    S3 = "S3"
    GCS = "GCS"
    AZURE = "AZURE"
    R2 = "R2"
    IBM = "IBM"
    OCI = "OCI"
    NEBIUS = "NEBIUS"
    COREWEAVE = "COREWEAVE"
    VASTDATA = "VASTDATA"
    HF = "HF"


class Storage:
    """The fields of an entry of `file_mounts`. The daemon checks them at the launch."""

    def __init__(
        self,
        name: str | None = None,
        source: Path | Sequence[Path] | None = None,
        stores: Sequence[StoreType | str] | None = None,
        persistent: bool | None = True,
        mode: StorageMode | str = StorageMode.MOUNT,
        **other: Any,
    ) -> None:
        self.name, self.source, self.persistent, self.mode = name, source, persistent, mode
        self._other = other
        if stores:
            if len(stores) > 1:
                raise UsageError(f"{stores!r} is not a list of one store", hint="give one, or none")
            self._other["store"] = stores[0]

    @staticmethod
    def from_yaml_config(config: Mapping[str, Any]) -> Storage:
        return Storage(**config)

    def to_yaml_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("name", "source", "persistent", "mode")}
        return {
            name: value.value if isinstance(value, enum.Enum) else value
            for name, value in {**own, **self._other}.items()
            if value is not None
        }

    def __repr__(self) -> str:
        return f"Storage(name={self.name!r}, source={self.source!r})"
