"""A path that SkyPilot programs import."""

from towline import *  # noqa: F403
