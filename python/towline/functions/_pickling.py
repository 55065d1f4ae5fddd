"""cloudpickle, with the file names that a worker's tracebacks need."""

import io
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

# What cloudpickle puts in place of every file name, in its later versions.
_NO_NAME = "<dynamic-code>"


def make_dumps(workdir: str | None) -> Callable[[object], bytes]:
    """A file in the workdir is named from there, so that a worker finds its lines in the copy."""
    try:
        import cloudpickle
    except ImportError as missing:
        raise ImportError(
            "towline.Executor needs cloudpickle: pip install cloudpickle"
        ) from missing
    prefix = os.path.join(workdir, "") if workdir else ""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, CodeType):
                return super().reducer_override(value)
            make, fields = self.dispatch_table[CodeType](value)
            name, given = value.co_filename.removeprefix(prefix), (_NO_NAME, value.co_filename)
            return make, tuple(name if type(own) is str and own in given else own for own in fields)

    def dumps(value: object) -> bytes:
        file = io.BytesIO()
        Pickler(file).dump(value)
        return file.getvalue()

    return dumps
