"""Finds out, in a throwaway process, whether an import starts CUDA."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ..common.timeouts import TIMEOUTS
from ..errors import PayloadError
from ..task.targets import FunctionTarget


@dataclass(frozen=True)
class Audit:
    target: str
    starts_cuda: bool
    call: str | None = None
    chain: list[str] = field(default_factory=list)  # "file.py:LINE: code", from the target down to the call

    def __str__(self) -> str:
        if not self.starts_cuda:
            return f"Importing {self.target} does not start CUDA."
        steps = "".join(f"\n  {step}" for step in self.chain)
        return (
            f"Importing {self.target} starts CUDA, through {self.call}:\n{steps}\n\n"
            "A process that imports it is locked to the GPUs that it saw at that moment. Move the call, or the\n"
            "import that leads to it, into the function that needs it. To count GPUs, torch.cuda.device_count()\n"
            "is safe. Until then, give it to gpu_task as text, and keep it out of flows, hooks and ordinary tasks."
        )


def audit(target: str | os.PathLike[str] | ModuleType | Callable[..., Any]) -> Audit:
    """Imports a module, a file or a target in a new process. It needs no GPU, and no CUDA build of torch.

    In a test: `result = audit("project.training"); assert not result.starts_cuda, result`.
    Raises PayloadError if the import fails before it starts CUDA.
    """
    if isinstance(target, ModuleType):
        target = target.__name__
    text = os.fspath(target).strip() if isinstance(target, str | os.PathLike) else str(FunctionTarget.of(target))
    with tempfile.TemporaryFile("w+") as answer:
        try:
            process = subprocess.run(
                [sys.executable, "-Pm", f"{__package__}.audit_process", str(answer.fileno())],
                input=json.dumps({"target": text, "path": [os.getcwd(), *sys.path]}).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[answer.fileno()],
                timeout=TIMEOUTS.audit_import,
            )
        except subprocess.TimeoutExpired:
            raise PayloadError(
                f"Importing {text} took over {TIMEOUTS.audit_import} s. Does it train on import?"
            ) from None
        answer.seek(0)
        if not (found := answer.read()):
            reason = process.stderr.decode(errors="replace").strip()[-4000:] or f"Exit status {process.returncode}."
            raise PayloadError(f"{text} cannot be imported, so it was not audited.\n{reason}")
    return Audit(text, **json.loads(found))
