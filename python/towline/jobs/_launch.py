"""Submits managed jobs: tasks, sweeps and sbatch scripts, and the failed ones again."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from towline._arguments import Jobs, Path, Variables, assignments, chosen
from towline._requests import RequestId, get, nothing, submit
from towline._task import Task
from towline.dag import Dag, task_fields
from towline.exceptions import UsageError
from towline.jobs._outputs import tail_logs

Launched = tuple[list[int], None]


def _launched(result: dict[str, Any]) -> Launched:
    return list(result["job_ids"]), None


def _axes(sweep: Mapping[str, Iterable[object]]) -> list[list[dict[str, Any]]]:
    for name, values in sweep.items():
        if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
            raise UsageError(
                f"the sweep of {name} is not a list of values",
                hint='for example: sweep={"LR": [0.01, 0.1]}',
            )
    return [[assignments({name: value})[0] for value in values] for name, values in sweep.items()]


def _members(env_sets: Iterable[Variables] | None) -> list[dict[str, Any]]:
    members = [{"variables": assignments(own)} for own in env_sets or []]
    if env_sets is not None and not members:
        raise UsageError("env_sets is empty", hint="give a dict of variables for each job")
    return members


def _prerequisites(depends_on: Jobs | None) -> list[Any] | None:
    return chosen(depends_on) if depends_on else None


def launch(
    task: Task | Dag,
    name: str | None = None,
    pool: str | None = None,
    num_jobs: int | None = None,
    *,
    sweep: Mapping[str, Iterable[object]] | None = None,
    env_sets: Iterable[Variables] | None = None,
    workers: int | None = None,
    max_parallel: int | None = None,
    depends_on: Jobs | None = None,
    detach_run: bool = True,
    retry_until_up: bool = False,
    race: bool = False,
    notify: str | None = None,
    dryrun: bool = False,
) -> RequestId[Launched]:
    """Submits the task as it is now. Gives the job ids, and None for the controller.

    There is a job for each combination of `sweep`'s values, `env_sets` and `num_jobs`.
    """
    request = submit(
        "jobs/launch",
        _launched,
        task=task.to_yaml_str() if isinstance(task, Dag) else task_fields(task),
        name=name,
        pool=pool,
        num_jobs=num_jobs,
        sweep=_axes(sweep or {}),
        env_files=_members(env_sets),
        workers=workers,
        max_parallel=max_parallel,
        depends_on=_prerequisites(depends_on),
        retry_until_up=retry_until_up,
        race=race,
        notify=notify,
        dryrun=dryrun,
    )
    for job_id in [] if detach_run else get(request)[0]:
        tail_logs(job_id=job_id)
    return request


def sbatch(
    script: Path,
    arguments: Sequence[object] = (),
    *,
    envs: Variables = None,
    secrets: Variables = None,
    config: Sequence[str] = (),
    depends_on: Jobs | None = None,
    notify: str | None = None,
    dryrun: bool = False,
    **flags: object,
) -> RequestId[Launched]:
    """Submits a plain sbatch script, with the current directory. Gives the same as `launch`.

    `flags` are those of `tow sbatch`, such as `time="4h"`, `gpus="H100:8"` or `workdir="src"`.
    """
    if isinstance(arguments, str):
        raise UsageError("the script's arguments are not a list", hint=f"write [{arguments!r}]")
    try:
        with open(os.path.expanduser(script), encoding="utf-8-sig") as file:
            text = file.read()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot read {script}: {error}", hint="give the path of a script, in UTF-8"
        ) from None
    return submit(
        "sbatch",
        _launched,
        name=script,
        text=text,
        arguments=[str(own) for own in arguments],
        flags={name: str(value) for name, value in flags.items() if value is not None},
        variables=assignments(envs) + assignments(secrets, secret=True),
        config=config,
        depends_on=_prerequisites(depends_on),
        notify=notify,
        dryrun=dryrun,
    )


def retry(
    jobs: Jobs,
    *,
    cancelled: bool = False,
    envs: Variables = None,
    secrets: Variables = None,
    workdir: Path | None = None,
    gpus: str | None = None,
    memory: float | str | None = None,
    time: str | None = None,
) -> RequestId[None]:
    """Runs the failed ones again, with their ids and workdirs. Secrets must be passed again."""
    return submit(
        "jobs/retry",
        nothing,
        jobs=chosen(jobs),
        cancelled=cancelled,
        variables=assignments(envs) + assignments(secrets, secret=True),
        workdir=workdir,
        gpus=gpus,
        memory=None if memory is None else str(memory),
        time=time,
    )
