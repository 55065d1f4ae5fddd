"""hq.py JOBS SLOTS COMMAND...: its last line is the seconds that HyperQueue takes for the jobs.

Its server listens on every interface, so this runs only in a network namespace of its own.
"""

import socket
import subprocess
import sys
import time
from pathlib import Path


def main() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("HyperQueue may have no interface but loopback; run this under `unshare --net`")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    jobs, slots, command = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]

    def describe(count: int, directory: Path) -> Job:
        directory.mkdir()
        job = Job(default_workdir=directory)
        for _ in range(count):
            job.program(command)
        return job

    with LocalCluster(str(Path("server").resolve()), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        # Once this has ended, the worker is ready.
        client.wait_for_jobs([client.submit(describe(slots, Path("first")))])
        job = describe(jobs, Path("timed"))
        began = time.time()
        succeeded = client.wait_for_jobs([client.submit(job)])
    starts = [log.stat().st_mtime for log in Path("timed").glob("*.stdout")]
    if not succeeded or len(starts) != jobs:
        sys.exit(f"not all of {jobs} jobs succeeded; {len(starts)} started")
    # Its client looks for the end only once a second, which is not held against it.
    print(max(starts) - began)


if __name__ == "__main__":
    main()
