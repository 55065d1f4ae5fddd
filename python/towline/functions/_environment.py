"""The Python that runs the calls: its version, its command, and the modules that it is sent."""

import inspect
import os
import re
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from towline._daemon import tow
from towline._requests import get, notice, submit
from towline._setup import OWN_VERSION, checked_setup
from towline._task import Resources, Task
from towline.exceptions import PythonVersionError, TowlineError
from towline.functions import _runner


def _word(python: str) -> str:
    return "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)


def setup_script(setup: str | Sequence[str] | None, python: str) -> str:
    return checked_setup(setup, _word(python), "executor", "python=")


def run_script(python: str, first_port: int, idle_seconds: float) -> str:
    # A project's own select.py must not stand in for the runner's. The calls get the workdir back.
    source = "import sys; sys.path[:] = filter(None, sys.path)\n" + inspect.getsource(_runner)
    return f"exec {_word(python)} -u -c {shlex.quote(source)} {first_port} {idle_seconds}"


def cloudpickle_sources() -> dict[str, str]:
    modules = dict(sys.modules).items()
    own = {name: module for name, module in modules if name.partition(".")[0] == "cloudpickle"}
    return {name: inspect.getsource(module) for name, module in own.items()}


def import_paths(workdir: str | None) -> list[str]:
    """The workdir, and those of its folders that this process imports from, such as a script's."""
    if workdir is None:
        return ["."]
    top = os.path.realpath(workdir)
    inside = (os.path.relpath(os.path.realpath(path), top) for path in sys.path)
    # A virtual environment in the workdir holds this computer's builds.
    theirs = {"..", "site-packages", f"python{OWN_VERSION}"}
    return list(dict.fromkeys([*(own for own in inside if theirs.isdisjoint(own.split("/"))), "."]))


def _site_of(resources: Resources) -> str | None:
    site = resources.region or f"{resources.infra}/".split("/")[1]
    return None if site in ("", "*") else str(site)


def _version_on(site: str) -> str | None:
    """None if it cannot be told. The workers' own check still holds then."""
    try:
        found = re.search(r"^Python (\d+\.\d+)\.", tow("ssh", site, "python3 -V"), re.MULTILINE)
    except TowlineError:
        return None
    return found[1] if found else None


def _candidates(task: Task) -> list[str]:
    named = {_site_of(one) for one in task.resources}
    config: Any = task.to_yaml_config().get("config", {})
    allowed = (config.get("slurm") or {}).get("allowed_clusters")
    if None not in named:
        return sorted(filter(None, named))
    if isinstance(allowed, list):
        return allowed
    return [site["site"] for site in get(submit("gpus", list)) if not site["error"]]


def sites_with_own_version(task: Task) -> list[str] | None:
    """Asks the login nodes. Returns the sites to keep to, or None if any will do."""
    sites = _candidates(task)
    with ThreadPoolExecutor() as threads:
        versions = dict(zip(sites, threads.map(_version_on, sites), strict=True))
    others = {site: own for site, own in versions.items() if own not in (None, OWN_VERSION)}
    lines = [f"{site} has Python {own}" for site, own in others.items()]
    if others and len(others) == len(sites):
        raise PythonVersionError(
            f"this is Python {OWN_VERSION}, and its functions run on no other version",
            lines,
            "use the same version here, or give the workers this one with an image or python=",
        )
    for line in lines:
        notice(f"{line}, not {OWN_VERSION}, so it gets no worker")
    return [site for site in sites if site not in others] if others else None
