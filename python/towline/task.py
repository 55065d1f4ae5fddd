"""A path that SkyPilot programs import."""

from towline._task import Task

__all__ = ["Task"]
