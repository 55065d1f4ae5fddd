"""A path that SkyPilot programs import."""

from towline._task import Resources

__all__ = ["Resources"]
