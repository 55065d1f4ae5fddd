"""A path that SkyPilot programs import."""

from towline.client import sdk

__all__ = ["sdk"]
