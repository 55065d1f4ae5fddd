"""A path that SkyPilot programs import."""

from towline.jobs import *  # noqa: F403
