"""Several tasks as one managed job: a pipeline, or a group that runs side by side."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from contextvars import Token
from typing import Any

from towline._arguments import Path
from towline._requests import get, submit
from towline._task import Task, open_dag
from towline.exceptions import UsageError
from towline.utils.yaml_utils import dump_yaml_str

__all__ = ["Dag", "DagExecution"]

_HEADER = {"name", "execution", "primary_tasks", "termination_delay", "inter_connection"}


class DagExecution(str, enum.Enum):
    SERIAL = "serial"
    PARALLEL = "parallel"


class Dag:
    """Its tasks run in the order of `>>`, or else as they were added.

    Tasks that are made inside `with Dag():` join it. The keywords are a task file's header.
    """

    def __init__(
        self,
        tasks: Iterable[Task] = (),
        *,
        name: str | None = None,
        execution: DagExecution | str = DagExecution.SERIAL,
        primary_tasks: Sequence[str] | None = None,
        termination_delay: int | str | Mapping[str, int | str] | None = None,
    ) -> None:
        self.name, self.execution = name, execution
        self.primary_tasks, self.termination_delay = primary_tasks, termination_delay
        self.tasks: list[Task] = []
        self._edges: set[tuple[Task, Task]] = set()
        self._entered: list[Token[Dag | None]] = []
        for task in tasks:
            self.add(task)

    @staticmethod
    def from_yaml(yaml_path: Path) -> Dag:
        """Reads and checks a file of one or more tasks."""
        return Dag._of(get(submit("parse", list, path=yaml_path)))

    @staticmethod
    def from_yaml_str(yaml_str: str) -> Dag:
        return Dag._of(get(submit("parse", list, text=yaml_str)))

    @staticmethod
    def _of(documents: list[dict[str, Any]]) -> Dag:
        has_header = len(documents) > 1 and documents[0].keys() <= _HEADER
        header = documents.pop(0) if has_header else {}
        # The daemon has refused it unless it is false.
        header.pop("inter_connection", None)
        stated = {name: value for name, value in header.items() if value is not None}
        return Dag(map(Task.from_yaml_config, documents), **stated)

    def add(self, task: Task) -> None:
        if task not in self.tasks:
            self.tasks.append(_checked(task))

    def remove(self, task: Task) -> None:
        self.tasks.remove(task)
        self._edges = {edge for edge in self._edges if task not in edge}

    def add_edge(self, first: Task, second: Task) -> None:
        """Has `second` run once `first` has succeeded."""
        self.add(first)
        self.add(second)
        self._edges.add((first, second))

    def set_execution(self, execution: DagExecution | str) -> None:
        self.execution = execution

    def is_job_group(self) -> bool:
        return self.execution.lower() == DagExecution.PARALLEL

    def _in_order(self) -> list[Task]:
        if not self._edges:
            return self.tasks
        if self.is_job_group():
            raise UsageError(
                "a group's tasks run side by side, and cannot be ordered",
                hint="leave out `>>`, or make it a pipeline",
            )
        after = dict(self._edges)
        chain = [task for task in self.tasks if task not in after.values()][:1]
        while chain and chain[-1] in after and after[chain[-1]] not in chain:
            chain.append(after[chain[-1]])
        if not len(chain) == len(self.tasks) == len(self._edges) + 1:
            raise UsageError(
                "the tasks of a Dag must form one chain",
                hint="for branches, launch each task by itself, with depends_on=",
            )
        return chain

    def to_yaml_str(self) -> str:
        """The same as a task file."""
        if not self.tasks:
            raise UsageError("the Dag has no task", hint="make them inside `with Dag():`")
        names = ("name", "execution", "primary_tasks", "termination_delay")
        header = {name: getattr(self, name) for name in names}
        return dump_yaml_str([header, *(task.to_yaml_config() for task in self._in_order())])

    def __enter__(self) -> Dag:
        self._entered.append(open_dag.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        open_dag.reset(self._entered.pop())

    def __len__(self) -> int:
        return len(self.tasks)

    def __repr__(self) -> str:
        return f"Dag({self.tasks!r}, name={self.name!r})"


def _checked(task: object) -> Task:
    if not isinstance(task, Task):
        raise UsageError(f"{task!r} is not a Task", hint="Task.from_yaml(PATH) reads a task file")
    return task


def task_fields(task: Task | Dag) -> dict[str, Any]:
    """For the calls that run one task."""
    if isinstance(task, Dag) and len(task) != 1:
        raise UsageError(
            f"the Dag has {len(task)} tasks, and this call takes one",
            hint="jobs.launch() runs pipelines and job groups",
        )
    return _checked(task.tasks[0] if isinstance(task, Dag) else task).to_yaml_config()
