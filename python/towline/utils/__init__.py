"""A path that SkyPilot programs import."""

from towline.utils import common_utils, status_lib, yaml_utils

__all__ = ["common_utils", "status_lib", "yaml_utils"]
