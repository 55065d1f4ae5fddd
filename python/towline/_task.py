"""A task file's fields, as objects. The daemon checks them, when they are launched."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from towline._arguments import Path as Path
from towline._arguments import Variables as Variables
from towline._requests import get, submit
from towline.clouds import Slurm as Slurm
from towline.data.storage import Storage
from towline.exceptions import UsageError

if TYPE_CHECKING:
    from towline.dag import Dag

# The Dag whose `with` block is running. New tasks join it.
open_dag: ContextVar[Dag | None] = ContextVar("open_dag", default=None)

# SkyPilot's way to give `config` with the resources.
_OVERRIDES = "_cluster_config_overrides"

_USUAL = (
    "cloud infra region zone accelerators cpus memory instance_type image_id ports autostop"
    " job_recovery use_spot disk_size"
).split()


def _stated(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _as_text(variables: Variables) -> dict[str, str | None]:
    pairs = dict(variables or {}).items()
    return {name: None if value is None else str(value) for name, value in pairs}


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Maps are merged key by key, and other values replaced."""
    both = dict(base)
    for name, value in over.items():
        are_maps = isinstance(value, Mapping) and isinstance(both.get(name), Mapping)
        both[name] = merged(both[name], value) if are_maps else value
    return both


def _move_overrides_to_config(fields: dict[str, Any]) -> None:
    outer = fields.get("resources") or {}
    shared = outer.pop(_OVERRIDES, None) or {}
    alternatives = outer.get("ordered") or outer.get("any_of") or [{}]
    first, *others = (own.pop(_OVERRIDES, None) or shared for own in alternatives)
    if any(other != first for other in others):
        raise UsageError(
            f"the task's Resources differ in {_OVERRIDES}",
            hint="a task has one config; its `cluster_configs` can differ by site",
        )
    if first:
        fields["config"] = merged(fields.get("config", {}), first)


class Resources:
    """A task file's `resources`. Each field can be read back as it was given, or is None."""

    def __init__(
        self,
        cloud: Slurm | str | None = None,
        *,
        infra: str | None = None,
        accelerators: str | Mapping[str, int] | None = None,
        cpus: float | str | None = None,
        memory: float | str | None = None,
        image_id: str | Mapping[str, str] | None = None,
        **other: Any,
    ) -> None:
        own = {"infra": infra, "accelerators": accelerators, "cpus": cpus, "memory": memory}
        place = {"cloud": cloud and str(cloud), "image_id": image_id}
        self._fields = _stated({**place, **own, **other})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (name not in _USUAL and name not in self._fields):
            raise AttributeError(f"Resources has no {name!r}")
        value = self._fields.get(name)
        return Slurm(str(value)) if name == "cloud" and str(value).lower() == "slurm" else value

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"Resources cannot be changed; use copy({name}=...)")
        super().__setattr__(name, value)

    def copy(self, **changes: Any) -> Resources:
        """The same with these fields changed. None clears one."""
        return Resources(**{**self._fields, **changes})

    @staticmethod
    def from_yaml_config(config: Mapping[str, Any] | None) -> list[Resources] | set[Resources]:
        """A `resources` field's alternatives, in the form that `Task.set_resources` takes."""
        base = dict(config or {})
        ordered, any_of = base.pop("ordered", None), base.pop("any_of", None)
        each = [Resources(**{**base, **own}) for own in ordered or any_of or [{}]]
        return each if ordered else set(each)

    def to_yaml_config(self) -> dict[str, Any]:
        return dict(self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._fields.items())
        return f"Resources({fields})"


Choice = Resources | Sequence[Resources] | set[Resources]


class Task:
    """What to run, and on what. The arguments are a task file's fields."""

    def __init__(
        self,
        name: str | None = None,
        *,
        setup: str | Sequence[str] | None = None,
        run: str | Sequence[str] | None = None,
        envs: Variables = None,
        secrets: Variables = None,
        workdir: Path | Mapping[str, str] | None = None,
        num_nodes: int | None = None,
        file_mounts: Mapping[str, Any] | None = None,
        storage_mounts: Mapping[str, Storage] | None = None,
        volumes: Mapping[str, Any] | None = None,
        resources: Choice | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.setup, self.run, self.workdir = name, setup, run, workdir
        self.envs, self.secrets = _as_text(envs), _as_text(secrets)
        self._num_nodes, self.config = num_nodes, config
        self.file_mounts, self.volumes = dict(file_mounts or {}), dict(volumes or {})
        # What has no attribute goes back to the daemon as it came.
        self._rest: dict[str, Any] = {}
        if resources is not None:
            self.set_resources(resources)
        self.set_storage_mounts(storage_mounts)
        if (dag := open_dag.get()) is not None:
            dag.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older release's pickle has no `storage_mounts`."""
        self.__dict__.update({"storage_mounts": {}, **state})

    def __rshift__(self, later: Task) -> Task:
        """`first >> second` orders two tasks of a pipeline."""
        if (dag := open_dag.get()) is None:
            raise UsageError("`>>` orders the tasks of a Dag", hint="use it inside `with Dag():`")
        dag.add_edge(self, later)
        return later

    @staticmethod
    def from_yaml(yaml_path: Path) -> Task:
        """Reads and checks a task file. Variables with no value are not required until launch."""
        return Task._only(get(submit("parse", list, path=yaml_path)))

    @staticmethod
    def from_yaml_str(yaml_str: str) -> Task:
        return Task._only(get(submit("parse", list, text=yaml_str)))

    @staticmethod
    def _only(documents: list[dict[str, Any]]) -> Task:
        if len(documents) > 1:
            raise UsageError(
                "the file holds several tasks, and a Task is one",
                hint="Dag.from_yaml(PATH) reads pipelines and job groups",
            )
        return Task.from_yaml_config(documents[0])

    @staticmethod
    def from_yaml_config(config: Mapping[str, Any]) -> Task:
        rest = copy.deepcopy(dict(config))
        own = "name setup run envs workdir num_nodes file_mounts volumes config".split()
        task = Task(**{name: rest.pop(name, None) for name in own})
        secrets = rest.pop("secrets", None) or []
        for item in secrets if isinstance(secrets, list) else [secrets]:
            task.update_secrets({item: None} if isinstance(item, str) else item)
        task._rest = rest
        return task

    def to_yaml_config(self) -> dict[str, Any]:
        """The task as a task file's fields."""
        scripts = {
            name: "\n".join(script) if isinstance(script, (list, tuple)) else script
            for name, script in (("setup", self.setup), ("run", self.run))
        }
        if twice := self.file_mounts.keys() & self.storage_mounts.keys():
            raise UsageError(
                f"{min(twice)} is both a file mount and a storage mount", hint="keep one"
            )
        stored = {path: own.to_yaml_config() for path, own in self.storage_mounts.items()}
        maps = {
            "envs": _as_text(self.envs),
            "secrets": _as_text(self.secrets),
            "file_mounts": {**self.file_mounts, **stored},
            "volumes": self.volumes,
            "config": self.config,
        }
        own = {"name": self.name, "num_nodes": self._num_nodes, "workdir": self.workdir}
        given = {name: value for name, value in maps.items() if value}
        fields = copy.deepcopy({**self._rest, **_stated({**own, **scripts}), **given})
        _move_overrides_to_config(fields)
        return fields

    def update_envs(self, envs: Variables) -> Task:
        """Adds or replaces variables. Numbers and other values become their `str`."""
        self.envs.update(_as_text(envs))
        return self

    def update_secrets(self, secrets: Variables) -> Task:
        self.secrets.update(_as_text(secrets))
        return self

    def set_file_mounts(self, file_mounts: Mapping[str, Any] | None) -> Task:
        self.file_mounts = dict(file_mounts or {})
        return self

    def update_file_mounts(self, file_mounts: Mapping[str, Any]) -> Task:
        self.file_mounts.update(file_mounts)
        return self

    def set_storage_mounts(self, storage_mounts: Mapping[str, Storage] | None) -> Task:
        """Mounts a store or a bucket at each path."""
        self.storage_mounts: dict[str, Storage] = {}
        return self.update_storage_mounts(storage_mounts or {})

    def update_storage_mounts(self, storage_mounts: Mapping[str, Storage]) -> Task:
        for path, storage in storage_mounts.items():
            if not isinstance(storage, Storage):
                raise UsageError(
                    f"the mount at {path} is not a Storage",
                    hint='write Storage(name="my-runs"), or Storage(source="s3://bucket")',
                )
        self.storage_mounts.update(storage_mounts)
        return self

    def set_resources(self, resources: Choice) -> Task:
        """A list is an order of preference; of a set, whichever starts soonest is taken."""
        each = list(resources) if isinstance(resources, Iterable) else [resources]
        if not each or not all(isinstance(one, Resources) for one in each):
            raise UsageError(
                "resources must be Resources, or a list or set of them",
                hint='for example: Resources(accelerators="H100:8")',
            )
        fields = [one.to_yaml_config() for one in each]
        kind = "any_of" if isinstance(resources, (set, frozenset)) else "ordered"
        if kind == "any_of":
            fields.sort(key=repr)
        self._rest["resources"] = fields[0] if len(fields) == 1 else {kind: fields}
        return self

    def set_resources_override(self, override_params: Mapping[str, Any]) -> Task:
        """Changes these fields in every alternative."""
        own = self.resources
        return self.set_resources(type(own)(one.copy(**override_params) for one in own))

    @property
    def resources(self) -> list[Resources] | set[Resources]:
        return Resources.from_yaml_config(self._rest.get("resources"))

    @property
    def num_nodes(self) -> int:
        meshes = self._rest.get("meshes") or {}
        return int(self._num_nodes or sum(map(int, meshes.values())) or 1)

    @num_nodes.setter
    def num_nodes(self, count: int | None) -> None:
        self._num_nodes = count

    def __repr__(self) -> str:
        return f"Task(name={self.name!r}, run={self.run!r})"
