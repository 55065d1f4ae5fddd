"""A ProxyCommand that adds a round trip: delay.py HOST PORT MILLISECONDS."""

import os
import queue
import socket
import sys
import threading
import time


def carry(source: int, sink: int, delay: float) -> None:
    pieces: queue.Queue[tuple[float, bytes]] = queue.Queue()

    def listen() -> None:
        while piece := os.read(source, 1 << 18):
            pieces.put((time.monotonic() + delay, piece))
        pieces.put((0, b""))

    threading.Thread(target=listen, daemon=True).start()
    while True:
        due, piece = pieces.get()
        if not piece:
            os._exit(0)
        time.sleep(max(0, due - time.monotonic()))
        while piece:
            piece = piece[os.write(sink, piece) :]


if __name__ == "__main__":
    server = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    half = float(sys.argv[3]) / 2000
    threading.Thread(target=carry, args=(0, server.fileno(), half), daemon=True).start()
    carry(server.fileno(), 1, half)
