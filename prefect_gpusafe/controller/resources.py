"""What a gang asks for, and what a node has."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Host:
    id: str
    address: str
    resources: Mapping[str, float]

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))

    @property
    def name(self) -> str:
        return f"node {self.address}"

    def place(self, slot: int) -> str:
        """A place is the id of a host, or this name for one of its GPUs."""
        return f"{self.id}/{slot}"

    def slots_among(self, places: Collection[str]) -> set[int]:
        return {slot for slot in range(self.gpus) if self.place(slot) in places}


@dataclass(frozen=True)
class ResourceRequest:
    workers: int
    per_node: int | None = None
    gpus: float = 0  # this and the next two are for each worker
    cpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    accelerator_type: str | None = None
    least: int | None = None  # workers of an elastic gang, of which `workers` is then the most

    def sizes(self) -> list["ResourceRequest"]:
        """The requests of a fixed size that would do, largest first."""
        counts = range(self.workers, (self.least or self.workers) - 1, -1)
        return [replace(self, workers=count, least=None) for count in counts if not count % (self.per_node or 1)]

    @property
    def share(self) -> float:
        """How much of each of its GPUs a rank holds."""
        return min(self.gpus, 1)

    def gpu_count(self, ranks: int) -> int:
        """How many different GPUs these ranks use: two ranks never share one."""
        return ranks * int(self.gpus if self.gpus >= 1 else self.gpus > 0)

    def __str__(self) -> str:
        amounts = {"GPU": self.gpus, "CPU": self.cpus, **self.resources}
        each = " + ".join(f"{amount:g} {name}" for name, amount in amounts.items() if amount) or "nothing"
        kind = f" ({self.accelerator_type})" if self.accelerator_type else ""
        spread = f", {self.per_node} on each node" if self.per_node else ""
        return f"{self.workers} x {each}{kind}{spread}"
