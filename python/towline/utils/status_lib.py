"""A path that SkyPilot programs import."""

from towline._records import ClusterStatus

__all__ = ["ClusterStatus"]
