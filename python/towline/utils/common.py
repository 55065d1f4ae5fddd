"""A path that SkyPilot programs import."""

from towline._records import StatusRefreshMode

__all__ = ["StatusRefreshMode"]
