"""For `sky.clouds.Slurm()`, the only cloud."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from towline.exceptions import NotSupportedError

__all__ = ["Cloud", "CloudImplementationFeatures", "Slurm"]


class CloudImplementationFeatures(enum.Enum):
    STOP = "stop"
    AUTOSTOP = "autostop"
    AUTODOWN = "autodown"
    MULTI_NODE = "multi-node"
    DOCKER_IMAGE = "docker_image"
    OPEN_PORTS = "open_ports"
    STORAGE_MOUNTING = "storage_mounting"
    SPOT_INSTANCE = "spot_instance"


class Slurm(str):
    """For `Resources(cloud=Slurm())`. It is also the text of that field."""

    def __new__(cls, spelling: str = "Slurm") -> Slurm:
        return super().__new__(cls, spelling)

    def __repr__(self) -> str:
        return "Slurm"

    @staticmethod
    def check_features_are_supported(
        resources: object, requested_features: Iterable[CloudImplementationFeatures]
    ) -> None:
        """Raises if Slurm lacks one. What a particular site lacks is found at the launch."""
        if CloudImplementationFeatures.SPOT_INSTANCE in requested_features:
            raise NotSupportedError(
                "Slurm has no spot instances", hint="choose a preemptible partition or QOS"
            )


Cloud = Slurm
