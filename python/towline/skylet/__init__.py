"""A path that SkyPilot programs import."""

from towline.skylet import job_lib

__all__ = ["job_lib"]
