"""AMD GPUs, whose three mask variables act one after another.

ROCR_VISIBLE_DEVICES filters the machine's cards. HIP_VISIBLE_DEVICES then indexes into what is left, and
CUDA_VISIBLE_DEVICES stands in for it where it is unset. Ray reads and sets only HIP's.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .gpu import Environment, Fault, Gpu, Reading, ask_runtime, undeclared

_PROBE = """
import json, torch
assert torch.version.hip, f"torch {torch.__version__} is not a ROCm build"
cards = [torch.cuda.get_device_properties(ordinal) for ordinal in range(torch.cuda.device_count())]
print(json.dumps({"cards": [(f"GPU-{card.uuid}", card.name) for card in cards]}))
"""


def match_slots(declared: int, inherited: Environment, cards: Sequence[Sequence[str]]) -> list[Gpu]:
    """`cards` holds the UUID and the name of each card that ROCR's mask leaves, in its order."""
    rocr, hip, cuda = (inherited.get(f"{name}_VISIBLE_DEVICES") for name in ("ROCR", "HIP", "CUDA"))
    ids = [entry.strip() for entry in rocr.split(",")] if rocr else list(map(str, range(len(cards))))
    allowed = _indices(cuda if hip is None else hip, [uuid for uuid, _ in cards])
    gpus = []
    for slot in range(declared):
        # Without a HIP mask, Ray's slot is the index itself, and a CUDA mask can only forbid it.
        index = (allowed[slot] if slot < len(allowed) else None) if hip else slot
        if index is None or index not in allowed:
            fault = undeclared(declared, len(allowed), inherited)
            hint = " On AMD, Ray follows only HIP_VISIBLE_DEVICES, which counts within ROCR_VISIBLE_DEVICES."
            gpus.append(Gpu(slot, "", fault=replace(fault, text=fault.text + hint)))
        else:
            gpus.append(Gpu(slot, ids[index], cards[index][0], cards[index][1]))
    return gpus


def _indices(mask: str | None, uuids: Sequence[str]) -> list[int]:
    """A list ends at its first entry that is not exactly a card's number or UUID. Repeats are passed over."""
    if mask is None:
        return list(range(len(uuids)))
    # Torch shows the 16 characters of ROCm's own UUID as the bytes of a standard one.
    known = {uuid.replace("-", "")[3:]: index for index, uuid in enumerate(uuids)}
    numbers, found = {str(index): index for index in range(len(uuids))}, list[int]()
    for entry in mask.split(","):
        index = numbers.get(entry, known.get(entry.removeprefix("GPU-").encode().hex()))
        if index is None:
            break
        found += [index] * (index not in found)
    return found


class Amd:
    def __init__(self, inherited: Environment) -> None:
        self._inherited = inherited

    def inventory(self, declared: int) -> list[Gpu]:
        rocr = {name: value for name, value in self._inherited.items() if name == "ROCR_VISIBLE_DEVICES"}
        answer = ask_runtime(["-Pc", _PROBE], rocr)
        if "error" in answer:
            fault = Fault(f"ROCm does not start: {answer['error']}. Install ROCm, and a ROCm build of torch.")
            return [Gpu(slot, str(slot), fault=fault) for slot in range(declared)]
        return match_slots(declared, self._inherited, answer["cards"])

    def examine(self, gpu: Gpu, share: float) -> Gpu:
        """The only check of health is that the runtime listed the card."""
        return gpu

    def readings(self, gpus: Sequence[Gpu]) -> Iterator[dict[str, Reading]]:
        return itertools.repeat({})

    def mask(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """ROCR's mask picks the cards, and the other two pass all of them on in the same order."""
        everything = ",".join(map(str, range(len(gpus))))
        return {
            "ROCR_VISIBLE_DEVICES": ",".join(gpu.id for gpu in gpus),
            "HIP_VISIBLE_DEVICES": everything,
            "CUDA_VISIBLE_DEVICES": everything,
        }

    def trouble(self, built_for: str | None = None) -> str | None:
        return None

    def driver_version(self) -> str | None:
        with contextlib.suppress(OSError):
            return Path("/sys/module/amdgpu/version").read_text().strip()
        return None
