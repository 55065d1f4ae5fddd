"""Your Slurm jobs that Towline did not submit. Each is named as `SITE:SLURM_ID`."""

from typing import IO

from towline._arguments import Names, listed
from towline._daemon import events
from towline._records import ManagedJobStatus, Record, records
from towline._requests import RequestId, nothing, print_log, submit

__all__ = ["cancel", "queue", "status", "tail_logs"]


def queue(sites: Names = None) -> RequestId[Record]:
    """`slurm_jobs` has those that have not ended, and `unanswered` the sites that are missing."""
    return submit(
        "slurm/queue",
        lambda found: Record(found, slurm_jobs=records(found["slurm_jobs"], ManagedJobStatus)),
        sites=listed(sites),
    )


def status(job: str) -> RequestId[list[Record]]:
    """The job's row, or one for each member of an array."""
    return submit("slurm/status", lambda rows: records(rows, ManagedJobStatus), job=job)


def tail_logs(
    job: str, follow: bool = True, tail: int = 0, output_stream: IO[str] | None = None
) -> None:
    """Prints the job's output files."""
    print_log(events("slurm/logs", job=job, follow=follow, tail=tail), output_stream)


def cancel(jobs: Names) -> RequestId[None]:
    return submit("slurm/cancel", nothing, jobs=listed(jobs))
