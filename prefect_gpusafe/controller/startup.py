"""The deadlines of what a function's ranks do before any of the user's code loads. It is told the time."""

from collections.abc import Sequence

from ..errors import DeviceError, GPUSafeError, RankError, plural
from ..messages import Starting
from .blame import RankStatus


class StartUp:
    def __init__(self, device_seconds: float, group_seconds: float) -> None:
        self._device_seconds, self._group_seconds = device_seconds, group_seconds
        self._phases: dict[int, tuple[str, float]] = {}  # by rank, with the time at which it began
        self.hung_device: int | None = None  # the rank whose CUDA has not started in time

    def record(self, event: Starting, now: float) -> None:
        self._phases[event.rank] = event.phase, now

    def overdue(self, ranks: Sequence[RankStatus], now: float) -> GPUSafeError | None:
        starting = {rank: since for rank, (phase, since) in self._phases.items() if phase == "device"}
        joining = {rank: since for rank, (phase, since) in self._phases.items() if phase == "group"}
        for rank, since in starting.items():
            if now > since + self._device_seconds:
                self.hung_device = rank
                return DeviceError(
                    f"{ranks[rank].name}: CUDA has not started within {self._device_seconds:g} s. Look for Xid errors "
                    "in `dmesg`, and reset the GPU or reboot the node.",
                    retryable=True,
                )
        if starting or not joining or now <= min(joining.values()) + self._group_seconds:
            return None
        absent = [status.rank for status in ranks if status.rank not in self._phases]
        late = absent or sorted(joining)
        names = ", ".join(f"{rank} on {ranks[rank].node}" for rank in late[:8])
        more = f" and {len(late) - 8} more" if len(late) > 8 else ""
        return RankError(
            f"The process group was not ready within {self._group_seconds:g} s: {plural('rank', len(late))} {names}"
            f"{more} never joined it. Check that the nodes reach each other on any TCP port, and that "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME name the right interface. NCCL_DEBUG=INFO shows NCCL's choice.",
            rank=late[0] if len(late) == 1 else None,
        )
