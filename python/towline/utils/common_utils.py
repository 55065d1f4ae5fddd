"""A path that SkyPilot programs import."""

from towline.utils.yaml_utils import dump_yaml_str

__all__ = ["dump_yaml_str"]
