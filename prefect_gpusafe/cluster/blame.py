"""Names the first cause of a failed attempt from what each rank did. Pure.

The earliest error is often a victim's, and in a hang the stacks alone mislead.
"""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import RankError
from ..messages import Exited, Raised

_COLLATERAL = re.compile(
    r"gloo/transport|Gloo connectFullMesh|Dist(Network|Store)Error|gloo::\w+Exception"
    r"|ncclRemoteError|remote process exit|NCCL communicator was aborted|Watchdog caught collective"
)
_SIGNAL_HINTS = {
    signal.SIGKILL: "Something outside killed it. If the node ran out of memory, `dmesg` says so.",
    signal.SIGSEGV: "Native code crashed. Look for an extension built for another version of torch or CUDA.",
    signal.SIGBUS: "This usually means that /dev/shm is full. Enlarge it, or use fewer data loader workers.",
    signal.SIGABRT: "Native code aborted, and its last output should say why.",
}
_OOM_HINT = "The kernel's OOM killer struck. Use less memory or fewer data loader workers, or a larger node."
_GPU_OOM_HINT = "The GPU's memory is used up. Lower the batch size, or raise a fractional gpus_per_worker."


@dataclass(frozen=True)
class Fate:
    """What is known of one rank."""

    rank: int
    node: str
    raised: Raised | None = None
    exited: Exited | None = None
    returned: bool = False
    failed_at: float | None = None
    collectives: int | None = None
    silent: bool = False  # its pulse has stopped: it is frozen, or holds the GIL
    stack: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.raised or (self.exited and not self.returned))

    @property
    def collateral(self) -> bool:
        """Whether it only failed because a peer had gone or never came."""
        if self.raised:
            return bool(_COLLATERAL.search(self.raised.traceback))
        aborted = self.failed and self.exited and (self.exited.status == -signal.SIGABRT or self.exited.status > 0)
        return bool(aborted and self.exited and _COLLATERAL.search(self.exited.last_output))

    @property
    def name(self) -> str:
        return f"Rank {self.rank} on {self.node}"


def first_cause(fates: Sequence[Fate]) -> Fate | None:
    causes = [fate for fate in fates if fate.failed and not fate.collateral]
    return min(causes, key=lambda fate: fate.failed_at or 0, default=None)


def blame_failure(fates: Sequence[Fate]) -> RankError:
    """For an attempt in which some rank failed."""
    if cause := first_cause(fates):
        return _error(f"{cause.name} {_how(cause)}", cause, fates)
    victim = min((fate for fate in fates if fate.failed), key=lambda fate: fate.failed_at or 0)
    others = [fate for fate in fates if not fate.failed]
    culprit = others[0] if len(others) == 1 else _laggard(fates)
    if culprit and not culprit.failed:
        what = "returned" if culprit.returned else "stopped taking part"
        return _error(f"{culprit.name} {what} while others were in a collective.", culprit, fates)
    headline = "The culprit is unknown: all errors come from the ranks' connections, so check the network."
    error = _error(f"{headline} {victim.name} {_how(victim)}", None, fates)
    if victim.raised:
        error.remote_type, error.remote_traceback = victim.raised.type_name, victim.raised.traceback
    return error


def blame_stall(fates: Sequence[Fate], seconds: float) -> RankError:
    headline = f"No progress for {seconds:.0f} s (see stall_timeout_seconds)."
    running = [fate for fate in fates if not fate.returned]
    silent = [fate for fate in running if fate.silent]
    if culprit := silent[0] if len(silent) == 1 else _laggard(fates):
        if culprit.returned:
            why = "returned while others were in a collective"
        else:
            why = "hangs, and does not answer" if culprit.silent else "hangs, while the others wait in a collective"
        return _error(f"{headline} {culprit.name} {why}.", culprit, fates)
    if len(running) == 1:
        return _error(f"{headline} {running[0].name} hangs.", running[0], fates)
    unknown = "The culprit is unknown, as no single rank is behind the others. The attempts artifact has all stacks."
    return _error(f"{headline} {unknown}", None, fates)


def _laggard(fates: Sequence[Fate]) -> Fate | None:
    """The one rank that has entered fewer collectives than all the others."""
    if len(fates) < 2 or any(fate.collectives is None for fate in fates):
        return None
    last, next_to_last = sorted(fates, key=lambda fate: fate.collectives or 0)[:2]
    return last if last.collectives != next_to_last.collectives else None


def _how(fate: Fate) -> str:
    if raised := fate.raised:
        hint = f"\n{_GPU_OOM_HINT}" * bool(re.search(r"(CUDA|HIP)( error:)? out of memory", raised.message))
        return f"raised {raised.type_name}: {raised.message}{hint}\n\n{raised.traceback}"
    assert fate.exited
    if (status := fate.exited.status) >= 0:
        return f"exited with status {status}{' before its function returned' * (status == 0)}."
    oom = status == -signal.SIGKILL and fate.exited.oom_killer_ran
    names = {int(known): known.name for known in signal.Signals}
    hints = {int(known): hint for known, hint in _SIGNAL_HINTS.items()}
    return f"was killed by {names.get(-status, f'signal {-status}')}.\n{_OOM_HINT if oom else hints.get(-status, '')}"


def _error(text: str, culprit: Fate | None, fates: Sequence[Fate]) -> RankError:
    parts = [text.rstrip()]
    if culprit and culprit.stack and not culprit.failed:
        parts.append(f"Its stack:\n{culprit.stack}")
    if culprit and culprit.failed and (end := culprit.raised or culprit.exited) and end.last_output:
        parts.append(f"Its last output:\n{end.last_output}")
    if others := [_aside(fate) for fate in fates if culprit and fate is not culprit]:
        more = [f"and {len(others) - 8} more"] * (len(others) > 8)
        parts.append("Collateral: " + "; ".join(others[:8] + more) + ".")
    raised = culprit.raised if culprit else None
    return RankError(
        "\n\n".join(parts),
        rank=culprit.rank if culprit else None,
        remote_type=raised.type_name if raised else None,
        remote_traceback=raised.traceback if raised else None,
    )


def _aside(fate: Fate) -> str:
    if fate.collateral:
        return f"rank {fate.rank} lost its peer"
    if fate.failed:
        return f"rank {fate.rank} later {_how(fate).splitlines()[0][:200].rstrip('. ')}"
    return f"rank {fate.rank} {'had returned' if fate.returned else 'was stopped'}"
