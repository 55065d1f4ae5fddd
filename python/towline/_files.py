"""An allocation's files, named stores, and cleaning up."""

from towline._arguments import Names, Path, listed
from towline._records import Record, as_records
from towline._requests import RequestId, nothing, submit


def sync(
    cluster_name: str, workdir: Path | None = None, *, delete: bool = False, dryrun: bool = False
) -> RequestId[list[Record] | None]:
    """Sends the local files that have changed. A dry run gives each one's `action` and `path`."""
    return submit(
        "sync", as_records, name=cluster_name, workdir=workdir, delete=delete, dryrun=dryrun
    )


def gather(cluster_name: str, remote: str, local: Path) -> RequestId[None]:
    """Fetches a path, as jobs see it, into a local directory."""
    return submit("gather", nothing, name=cluster_name, remote=remote, local=local)


def storage_ls(sites: Names = None) -> RequestId[list[Record]]:
    """The named stores."""
    return submit("storage/ls", as_records, sites=listed(sites))


def storage_gather(remote: str, local: Path, sites: Names = None) -> RequestId[str]:
    """Fetches `STORE` or `STORE/PATH` into a local directory, and gives its path."""
    return submit("storage/gather", str, remote=remote, local=local, sites=listed(sites))


def storage_delete(
    name: Names = None, *, all: bool = False, sites: Names = None
) -> RequestId[list[Record]]:
    """Deletes these stores for good, or all, and gives their rows."""
    return submit("storage/delete", as_records, names=listed(name), all=all, sites=listed(sites))


def clean(
    names: Names = None,
    *,
    sites: Names = None,
    images: bool = False,
    runs: bool = False,
    older_than: int = 0,
    dryrun: bool = False,
) -> RequestId[list[Record]]:
    """Deletes cached images and the files of ended work, and gives a row for each.

    `images` or `runs` chooses one kind. `older_than` is in seconds.
    """
    return submit(
        "clean",
        as_records,
        names=listed(names),
        sites=listed(sites),
        images=images,
        runs=runs,
        older_than=older_than,
        dryrun=dryrun,
    )
