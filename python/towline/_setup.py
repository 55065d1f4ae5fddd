"""The `setup` of workers that are sent pickled bytecode, which only the same Python can load."""

import sys
from collections.abc import Sequence

OWN_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

_VERSION_CHECK = """
found=$({python} -c 'import sys; print("%d.%d" % sys.version_info[:2])') || exit
if [ "$found" != {own} ]; then
  echo "The workers have Python $found, and the {sender} has {own}. Choose theirs with {argument} or an image." >&2
  exit 1
fi
"""  # noqa: E501


def checked_setup(
    setup: str | Sequence[str] | None, python: str, sender: str, argument: str
) -> str:
    """The user's `setup`, which may install that Python, and then the check of its version.

    `python` is a word of shell. The message names this end as `sender`, and its `argument`.
    """
    check = _VERSION_CHECK.format(python=python, own=OWN_VERSION, sender=sender, argument=argument)
    own = setup if isinstance(setup, str) else "\n".join(setup or ())
    return f"(\n{own}\n) || exit{check}" if own.strip() else check
