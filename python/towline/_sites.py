"""What the sites have, what work uses of them, and what they would be sent."""

from towline._arguments import Names, Path, listed
from towline._records import Record, as_records
from towline._requests import RequestId, submit
from towline._task import Task
from towline.dag import Dag, task_fields


def check(
    sites: Names = None, *, fix: bool = False, deep: bool = False, image_id: str | None = None
) -> RequestId[list[Record]]:
    """A report for each site, with `enabled` and `findings`. `deep` also runs a small job."""
    return submit("check", as_records, sites=listed(sites), fix=fix, deep=deep, image_id=image_id)


def gpus(
    site: str | None = None, partition: str | None = None, *, per_node: int = 0
) -> RequestId[list[Record]]:
    """A row for each site, with its `gpus` and `partitions`, or else its `error`."""
    return submit(
        "gpus", as_records, site=site, partition=partition, per_node=per_node, with_partitions=True
    )


def render(task: Task | Dag, hold: bool = False) -> RequestId[str]:
    """The task's sbatch script. With `hold`, it keeps the nodes afterwards."""
    return submit("render", str, task=task_fields(task), hold=hold)


def top(names: Names = None) -> RequestId[list[Record]]:
    """The newest readings of running work."""
    return submit("top", as_records, names=listed(names))


def metrics(cluster_name: str, job_id: int | None = None) -> RequestId[Record]:
    """The readings over the life of an allocation, or of one job in it."""
    return submit("metrics", as_records, name=cluster_name, job_id=job_id)


def profile(
    cluster_name: str, seconds: int = 10, job_id: int | None = None, file: Path | None = None
) -> RequestId[str]:
    """Samples the Python of running jobs with py-spy. Gives the path of one trace of all ranks."""
    return submit("profile", str, name=cluster_name, seconds=seconds, job_id=job_id, file=file)


def usage(days: float = 7) -> RequestId[list[Record]]:
    """GPU-hours by site, model and name."""
    return submit("usage", as_records, since=round(days * 24 * 3600))
