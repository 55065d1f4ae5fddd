"""A path that SkyPilot programs import."""

from towline._records import JobStatus

__all__ = ["JobStatus"]
