"""What a gang asks for, what a node has, and how the gang could be spread over the nodes. Pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..devices.gpu import NEEDS_AMDSMI
from ..errors import plural

_NO_GPU = f'To train on CPU, pass gpus_per_worker=0 or "auto". {NEEDS_AMDSMI}'
_SLACK = 1e-6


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

    def gpu_id(self, slot: int) -> str:
        """Names one of its GPUs across the cluster. A *place* is such an id, or that of a host."""
        return f"{self.id}/{slot}"

    def slots_among(self, places: Collection[str]) -> set[int]:
        return {slot for slot in range(self.gpus) if self.gpu_id(slot) in places}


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
        """Returns the requests of a fixed size that would do, largest first."""
        counts = range(self.workers, (self.least or self.workers) - 1, -1)
        return [replace(self, workers=count, least=None) for count in counts if not count % (self.per_node or 1)]

    @property
    def share(self) -> float:
        """How much of each of its GPUs a rank holds."""
        return min(self.gpus, 1)

    def gpu_count(self, ranks: int) -> int:
        """Returns how many different GPUs these ranks use: two ranks never share one."""
        return ranks * int(self.gpus if self.gpus >= 1 else self.gpus > 0)

    def __str__(self) -> str:
        amounts = {"GPU": self.gpus, "CPU": self.cpus, **self.resources}
        each = " + ".join(f"{amount:g} {name}" for name, amount in amounts.items() if amount) or "nothing"
        kind = f" ({self.accelerator_type})" if self.accelerator_type else ""
        spread = f", {self.per_node} on each node" if self.per_node else ""
        return f"{self.workers} x {each}{kind}{spread}"


@dataclass(frozen=True)
class Shape:
    ranks_per_node: int
    hosts: tuple[Host, ...]  # all that are large enough, of which the gang takes as many as it needs


def bundle_for(request: ResourceRequest, ranks: int) -> dict[str, float]:
    """Returns what to reserve on a node. A bundle can hold only one fraction, so the others are added later."""
    amounts = {name: amount * ranks for name, amount in {"CPU": request.cpus, **request.resources}.items()}
    amounts["GPU"] = request.gpus * ranks if request.gpus >= 1 else request.gpus
    if request.accelerator_type:
        amounts[f"accelerator_type:{request.accelerator_type}"] = 0.001
    return {name: amount for name, amount in amounts.items() if amount} or {"memory": 1}


def totals_for(request: ResourceRequest, ranks: int) -> dict[str, float]:
    return bundle_for(request, ranks) | ({"GPU": request.gpu_count(ranks)} if request.gpus else {})


def shares(request: ResourceRequest) -> list[int]:
    """Returns the possible numbers of ranks on each node, largest first."""
    return (
        [request.per_node]
        if request.per_node
        else [n for n in range(request.workers, 0, -1) if not request.workers % n]
    )


def shapes(request: ResourceRequest, hosts: Sequence[Host], broken: Mapping[str, int]) -> list[Shape]:
    """Returns the ways in which the gang fits these hosts once they are idle, with the fewest nodes first."""
    found = []
    for ranks in shares(request):
        large = tuple(
            host
            for host in hosts
            if host.gpus - broken.get(host.id, 0) >= request.gpu_count(ranks)
            and all(host.resources.get(name, 0) + _SLACK >= n for name, n in bundle_for(request, ranks).items())
        )
        if len(large) * ranks >= request.workers:
            found.append(Shape(ranks, large))
    return found


def largest(request: ResourceRequest, hosts: Sequence[Host], broken: Mapping[str, int]) -> int:
    """Returns the most workers that fit, or 0."""
    return next((size.workers for size in request.sizes() if shapes(size, hosts, broken)), 0)


def free_part(host: Host, free: Mapping[str, float], request: ResourceRequest, held_ranks: int = 0) -> Host:
    """The host with only what is free, or held by this gang. Fractions count as if each were on its own GPU."""
    held = bundle_for(request, held_ranks) | {"GPU": request.gpus * held_ranks} if held_ranks else {}
    amounts = {name: free.get(name, 0) + held.get(name, 0) for name in host.resources}
    gpus = min(host.gpus, int(amounts.get("GPU", 0) / (request.share or 1) + _SLACK))
    return replace(host, resources=amounts | {"GPU": gpus})


def preferences(avoid: Collection[str]) -> list[frozenset[str]]:
    """Returns what a placement leaves out at first: the hosts of the GPUs to avoid, and then only those GPUs."""
    hosts = {place.partition("/")[0] for place in avoid}
    return list(dict.fromkeys([frozenset(hosts), frozenset(avoid)]))


def why_not(request: ResourceRequest, hosts: Sequence[Host]) -> str:
    """Returns the cause and the remedy, for a gang that has no shape."""
    if request.accelerator_type:
        kinds = {name.partition(":")[2] for host in hosts for name in host.resources if "accelerator_type:" in name}
        if request.accelerator_type not in kinds:
            known = ", ".join(sorted(kinds)) or "none"
            return f"No node has the accelerator_type {request.accelerator_type!r}. The cluster has: {known}."
    for name, asked in totals_for(request, request.workers).items():
        if asked > (have := sum(host.resources.get(name, 0) for host in hosts)) + _SLACK:
            unit = plural(name, asked) if name in ("GPU", "CPU") else f"of {name!r}"
            remedy = {
                "GPU": "Lower workers or add nodes." if have else _NO_GPU,
                "CPU": "Lower workers or cpus_per_worker, which may be a fraction.",
            }.get(name, "Ask for less, or add nodes that declare it.")
            apart = " Ranks of one task never share a GPU." if name == "GPU" and request.gpus < 1 else ""
            return f"The task needs {asked:g} {unit} ({request}), but the cluster has {have:g}.{apart} {remedy}"
    names = [name for name in totals_for(request, 1) if not name.startswith("accelerator_type:")]
    layout = "; ".join(
        f"{host.name} has " + ", ".join(f"{host.resources.get(name, 0):g} {name}" for name in names) for host in hosts
    )
    return f"The task needs {request}, in equal shares on each node, but {layout}. Change workers or workers_per_node."
