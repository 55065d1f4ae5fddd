"""A path that SkyPilot programs import."""

from towline.jobs.client import sdk

__all__ = ["sdk"]
