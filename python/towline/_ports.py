"""Ports of this computer that lead to an allocation."""

from typing import Any

from towline._requests import RequestId, submit


def _addresses(forwards: list[dict[str, Any]], node: int) -> dict[int, str]:
    return {own["remote"]: f"127.0.0.1:{own['local']}" for own in forwards if own["node"] == node}


def endpoints(cluster: str, port: int | str | None = None) -> RequestId[dict[int, str]]:
    """The local address of each forwarded port of the first node, or of that one port."""

    def finish(forwards: list[dict[str, Any]]) -> dict[int, str]:
        found = _addresses(forwards, 0).items()
        return {own: address for own, address in found if port is None or str(own) == str(port)}

    return submit("forwards", finish, name=cluster)


def forward(
    cluster_name: str, port: int, local: int | None = None, *, node: int = 0, remove: bool = False
) -> RequestId[str | None]:
    """Forwards a port of a node, and gives its local address. With `remove`, it closes that."""
    return submit(
        "forwards",
        lambda forwards: _addresses(forwards, node).get(port),
        name=cluster_name,
        ports=[[local, port]],
        ranks={"point": [["host", node]]} if node else None,
        remove=remove,
    )
