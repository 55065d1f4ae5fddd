"""The daemon, which SkyPilot calls the API server, and this package's version."""

import importlib.metadata
import json
import re
from pathlib import Path

from towline._daemon import tow
from towline._records import Record


def own_version() -> str:
    """A checkout that is not installed has it in Cargo.toml."""
    manifest = Path(__file__).parent.parent.parent / "Cargo.toml"
    text = manifest.read_text() if manifest.is_file() else ""
    if found := re.search(r'^name = "towline"\nversion = "(.+)"', text, re.MULTILINE):
        return found[1]
    try:
        return importlib.metadata.version("towline")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def api_start() -> None:
    """Starts the daemon, as any other call would."""
    tow("api", "start")


def api_stop() -> None:
    """Stops the daemon. Jobs go on."""
    tow("api", "stop")


def api_info() -> Record:
    """The daemon's `version`, `pid`, `socket` and more. It is started if need be."""
    api_start()
    return Record(json.loads(tow("api", "info", "-o", "json")), status="healthy", api_version="1")
