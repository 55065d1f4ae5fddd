"""One Monarch worker. `towline.monarch` sends this text to each node, which has no `towline`."""

import ipaddress
import os
import socket
import time

from monarch.actor import start_worker_loop_forever


def serve() -> None:
    rank = int(os.environ["SKYPILOT_NODE_RANK"])
    host = socket.gethostbyname(os.environ["SKYPILOT_NODE_IPS"].split()[rank])
    # Other workers come by the node's address, and a tunnel by its loopback.
    interface = host if ipaddress.ip_address(host).is_loopback else "0.0.0.0"
    with socket.create_server((interface, 0)) as probe:
        port = probe.getsockname()[1]
    address = f"tcp://{host}:{port}"
    serving = start_worker_loop_forever(
        address=f"{address}@tcp://{interface}:{port}", ca="trust_all_connections"
    )
    for _ in range(600):
        with socket.socket() as knock:
            if knock.connect_ex((host, port)) == 0:
                print(f"Monarch worker {rank} listens at {address}.", flush=True)
                break
        time.sleep(0.1)
    else:
        raise SystemExit(f"the worker did not begin to listen at {address}")
    serving.get()


if __name__ == "__main__":
    serve()
