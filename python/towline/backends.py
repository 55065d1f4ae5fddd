"""An allocation's handle, and the backend that SkyPilot programs pass to `launch`."""

from towline._records import Record
from towline._task import Resources

__all__ = ["CloudVmRayBackend", "CloudVmRayResourceHandle", "Handle", "ResourceHandle"]


class CloudVmRayBackend:
    """SkyPilot's name for its default way to launch. Here it stands for the only one."""


class Handle(Record):
    """An allocation's row, with the names that SkyPilot's handle has."""

    @property
    def cluster_name(self) -> str:
        return str(self["name"])

    def get_cluster_name(self) -> str:
        return self.cluster_name

    @property
    def launched_nodes(self) -> int:
        return int(self["nodes"])

    @property
    def launched_resources(self) -> Resources:
        fields = ("cloud", "region", "zone", "accelerators", "cpus", "memory")
        return Resources(**{name: self[name] for name in fields})

    def internal_ips(self) -> list[str]:
        """Each node's address inside the cluster, the head's first."""
        # An older daemon gives only their names.
        return list(self.get("node_ips", self.node_names))

    def external_ips(self) -> list[str]:
        """The same, since nodes have no other. `endpoints` leads to them from this computer."""
        return self.internal_ips()

    @property
    def stable_internal_external_ips(self) -> list[tuple[str, str]]:
        return [(address, address) for address in self.internal_ips()]

    def get_hourly_price(self) -> float:
        """Slurm states no prices. `usage` counts GPU-hours."""
        return 0.0


ResourceHandle = CloudVmRayResourceHandle = Handle
