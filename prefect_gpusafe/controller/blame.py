"""Names the first cause of a failed attempt from what each rank did. Pure.

The earliest error is often a victim's, and in a hang the stacks alone mislead.
"""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import RankError
from ..protocol import watchdog
from ..protocol.messages import Collectives, Exited, Raised

_COLLATERAL = re.compile(
    r"gloo/transport|Gloo connectFullMesh|Dist(Network|Store)Error|gloo::\w+Exception|Connection closed by remote peer"
    r"|Another rank has not answered for"
    rf"|ncclRemoteError|remote process exit|NCCL communicator was aborted|{watchdog.TIMED_OUT.pattern}"
)
# Running out of memory and a failed assertion in a kernel are the code's doing.
_DEVICE_FAULT = re.compile(
    r"(CUDA|HIP|[Cc]uda)( driver)? (error|failure):?(?!.*(out of memory|device-side assert|invalid device ordinal))"
    r"|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)|ncclUnhandledCudaError|uncorrectable (ECC|NVLink)"
)
_NATIVE_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_SIGNAL_HINTS = {
    signal.SIGKILL: "Something outside killed it. If the node ran out of memory, `dmesg` says so.",
    signal.SIGSEGV: "Native code crashed. Look for an extension built for another version of torch or CUDA.",
    signal.SIGBUS: "This usually means that /dev/shm is full. Enlarge it, or use fewer data loader workers.",
    signal.SIGABRT: "Native code aborted, and its last output should say why.",
}
_OOM_HINT = "The kernel's OOM killer struck. Use less memory or fewer data loader workers, or a larger node."
_HUNG_KERNEL_HINT = (
    'Most likely a kernel hangs on one GPU: before torch 2.16, env={"TORCH_NCCL_ENABLE_TIMING": 1} tells on which. '
    "Otherwise the ranks called different collectives, or a link between their GPUs failed."
)
_HINTS = {
    r"(CUDA|HIP)( error:)? out of memory": (
        "The GPU's memory is used up. Lower the batch size, or raise a fractional gpus_per_worker."
    ),
    r"No backend type associated with device type cpu|A CPU backend must be enabled": (
        'The process group has only NCCL. Give the task backend="cpu:gloo,cuda:nccl", or in a script, give that to '
        "init_process_group."
    ),
}


@dataclass(frozen=True)
class RankStatus:
    """What is known of one rank."""

    rank: int
    node: str
    raised: Raised | None = None
    exited: Exited | None = None
    returned: bool = False
    failed_at: float | None = None
    collectives: Mapping[str, Collectives] | None = None
    silent: bool = False  # its heartbeat has stopped: it is frozen, or holds the GIL
    stack: str = ""

    @property
    def failed(self) -> bool:
        """A crash in an exit handler spoils no result. NCCL's watchdog shows that the GPU's work never ended."""
        if self.raised or not self.exited:
            return bool(self.raised)
        return not self.returned or bool(self.exited.status and watchdog.GAVE_UP.search(self.exited.last_output))

    @property
    def timed_out(self) -> bool:
        """Whether it failed after NCCL's watchdog had given up on a collective."""
        end = self.raised or self.exited
        return bool(self.failed and end and watchdog.TIMED_OUT.search(end.last_output))

    @property
    def collateral(self) -> bool:
        """Whether it only failed because a peer had gone or never came."""
        if self.raised:
            return bool(_COLLATERAL.search(self.raised.traceback))
        if self.exited and _DEVICE_FAULT.search(self.exited.last_output):
            return False
        aborted = self.failed and self.exited and (self.exited.status == -signal.SIGABRT or self.exited.status > 0)
        return bool(aborted and self.exited and _COLLATERAL.search(self.exited.last_output))

    @property
    def could_be_hardware(self) -> bool:
        """Whether it failed in a way that a faulty GPU or node could explain."""
        if self.raised:
            return bool(_DEVICE_FAULT.search(self.raised.message))
        return bool(self.failed and self.exited and -self.exited.status in _NATIVE_CRASHES)

    @property
    def killed_from_outside(self) -> bool:
        killed = not self.raised and self.exited and self.exited.status == -signal.SIGKILL
        return bool(killed and self.exited and not self.exited.oom_killer_ran)

    @property
    def name(self) -> str:
        return f"Rank {self.rank} on {self.node}"


def first_cause(ranks: Sequence[RankStatus]) -> RankStatus | None:
    causes = [status for status in ranks if status.failed and not status.collateral]
    return min(causes, key=lambda status: status.failed_at or 0, default=None)


def blame_failure(ranks: Sequence[RankStatus]) -> RankError:
    """Returns the error that names the first cause, for an attempt in which some rank failed."""
    if cause := first_cause(ranks):
        return _error(f"{cause.name} {_describe_failure(cause)}", cause, ranks)
    victim = min((status for status in ranks if status.failed), key=lambda status: status.failed_at or 0)
    timed_out = all(status.timed_out for status in ranks if status.failed)
    if culprit := _absent_from_timed_out_collective(ranks) if timed_out else _lost_peer(ranks):
        return _error(f"{culprit.name} {_describe_absence(culprit, ranks)}", culprit, ranks)
    if timed_out:
        headline = f"The culprit is unknown: a collective timed out, and no single rank is behind. {_HUNG_KERNEL_HINT}"
    else:
        headline = "The culprit is unknown: all errors come from the ranks' connections, so check the network."
    error = _error(f"{headline} {victim.name} {_describe_failure(victim)}", None, ranks)
    if victim.raised:
        error.remote_type, error.remote_traceback = victim.raised.type_name, victim.raised.traceback
    return error


def _lost_peer(ranks: Sequence[RankStatus]) -> RankStatus | None:
    """Returns the rank whose absence broke the others' connections."""
    others = [status for status in ranks if not status.failed]
    culprit = others[0] if len(others) == 1 else _straggler(ranks)
    return culprit if culprit and not culprit.failed else None


def _absent_from_timed_out_collective(ranks: Sequence[RankStatus]) -> RankStatus | None:
    """Finds the rank that never joined a collective that timed out.

    Which watchdog strikes first says nothing, and with a hung kernel the culprit's own strikes too.
    """
    if len(ranks) == 1:
        return ranks[0]
    if any(status.collectives is None for status in ranks):
        return _lost_peer(ranks)
    left = [status for status in ranks if status.returned and not status.failed]
    return _straggler(ranks) or (left[0] if len(left) == 1 else None)


def _describe_absence(culprit: RankStatus, ranks: Sequence[RankStatus]) -> str:
    reached = culprit.collectives or {}
    others = [counts for status in ranks for counts in (status.collectives or {}).items() if counts[0] in reached]
    launched_all = all(reached[group].launched >= counts.launched for group, counts in others)
    if launched_all and (culprit.timed_out or any(work.launched > work.started > 0 for work in reached.values())):
        return "launched a collective that its GPU never started, so a kernel before it hangs."
    return f"{'returned' if culprit.returned else 'stopped taking part'} while others were in a collective."


def failed_save(ranks: Sequence[RankStatus]) -> str:
    """Describes a last save that may have failed.

    Ranks that were interrupted may end in any way but with an error of their own.
    """
    raised = [
        status
        for status in ranks
        if status.raised and status.raised.type_name not in ("SystemExit", "KeyboardInterrupt")
    ]
    cause = first_cause([*raised, *(status for status in ranks if status.could_be_hardware)])
    return f"After the notice, {cause.name.replace('Rank', 'rank', 1)} {_describe_failure(cause)}" if cause else ""


def blame_stall(ranks: Sequence[RankStatus], seconds: float) -> RankError:
    headline = f"No progress for {seconds:.0f} s (see stall_timeout_seconds)."
    running = [status for status in ranks if not status.returned]
    silent = [status for status in running if status.silent]
    if culprit := silent[0] if len(silent) == 1 else _straggler(ranks):
        if culprit.returned:
            why = "returned while others were in a collective"
        else:
            why = "hangs, and does not answer" if culprit.silent else "hangs, while the others wait in a collective"
        return _error(f"{headline} {culprit.name} {why}.", culprit, ranks)
    if len(running) == 1:
        return _error(f"{headline} {running[0].name} hangs.", running[0], ranks)
    unknown = "The culprit is unknown, as no single rank is behind the others. The attempts artifact has all stacks."
    return _error(f"{headline} {unknown}", None, ranks)


def waits(ranks: Sequence[RankStatus]) -> list[tuple[int, set[int]]]:
    """Returns each rank that is ahead in some group, with the members that it waits for there."""
    found = []
    for group in {name for status in ranks for name in status.collectives or ()}:
        # Among ranks that have launched as many, one whose GPU hangs has started fewer.
        reached = {
            status.rank: status.collectives[group][:2]
            for status in ranks
            if status.collectives and group in status.collectives
        }
        least = min(reached.values())
        behind = {rank for rank, counts in reached.items() if counts == least}
        found += [(rank, behind) for rank in reached.keys() - behind]
    return found


def _straggler(ranks: Sequence[RankStatus]) -> RankStatus | None:
    """Returns the one rank that others wait for, and that waits for nobody."""
    if any(status.collectives is None for status in ranks):
        return None
    waiting = waits(ranks)
    causes = set().union(*(behind for _, behind in waiting)) - {rank for rank, _ in waiting}
    return ranks[causes.pop()] if len(causes) == 1 else None


def _describe_failure(status: RankStatus) -> str:
    if raised := status.raised:
        hint = "".join(f"\n{hint}" for text, hint in _HINTS.items() if re.search(text, raised.message))
        return f"raised {raised.type_name}: {raised.message}{hint}\n\n{raised.traceback}"
    assert status.exited
    if (code := status.exited.status) >= 0:
        return f"exited with status {code}." if code else "exited with status 0 before its function returned."
    oom = code == -signal.SIGKILL and status.exited.oom_killer_ran
    names = {int(known): known.name for known in signal.Signals}
    hints = {int(known): hint for known, hint in _SIGNAL_HINTS.items()}
    return f"was killed by {names.get(-code, f'signal {-code}')}.\n{_OOM_HINT if oom else hints.get(-code, '')}"


def _error(text: str, culprit: RankStatus | None, ranks: Sequence[RankStatus]) -> RankError:
    parts = [text.rstrip()]
    if culprit and culprit.stack and not culprit.failed:
        parts.append(f"Its stack:\n{culprit.stack}")
    if culprit and culprit.failed and (end := culprit.raised or culprit.exited) and end.last_output:
        parts.append(f"Its last output:\n{end.last_output}")
    if others := [_collateral_summary(status) for status in ranks if culprit and status is not culprit]:
        more = [f"and {len(others) - 8} more"] if len(others) > 8 else []
        parts.append("Collateral: " + "; ".join(others[:8] + more) + ".")
    raised = culprit.raised if culprit else None
    return RankError(
        "\n\n".join(parts),
        rank=culprit.rank if culprit else None,
        remote_type=raised.type_name if raised else None,
        remote_traceback=raised.traceback if raised else None,
    )


def _collateral_summary(status: RankStatus) -> str:
    if status.collateral:
        return f"rank {status.rank} lost its peer"
    if status.failed:
        return f"rank {status.rank} later {_describe_failure(status).splitlines()[0][:200].rstrip('. ')}"
    return f"rank {status.rank} {'had returned' if status.returned else 'was stopped'}"
