"""A path that SkyPilot programs import."""

from towline._records import ManagedJobStatus

__all__ = ["ManagedJobStatus"]
