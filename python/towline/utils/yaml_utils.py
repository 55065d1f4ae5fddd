"""Writes task files. JSON is valid YAML, so that needs no library."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from towline._daemon import plain

__all__ = ["dump_yaml_str"]

# JSON may hold these as they are, but YAML refuses them or takes them for line ends.
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def dump_yaml_str(config: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> str:
    """A list becomes several documents."""
    documents = [config] if isinstance(config, Mapping) else config
    texts = (json.dumps(own, indent=2, ensure_ascii=False, default=plain) for own in documents)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", "\n---\n".join(texts)) + "\n"
