"""The throwaway process of an audit: imports a target, and stops at the first thing that starts CUDA.

Without a GPU nothing really starts, so the calls that would are replaced. Where there is a driver, each
top-level line is also followed by a look at it, which catches native code.
"""

import ctypes
import inspect
import json
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from ..common import torch_private
from ..devices.cuda_state import cuda_has_started
from ..errors import PayloadError
from ..task.targets import INTERNAL_FILES, FunctionTarget, Target

_HARMLESS = ("GetVersion", "GetErrorString", "GetErrorName")


def answer(**fields: object) -> NoReturn:
    os.write(int(_ANSWER), json.dumps(fields).encode())
    os._exit(0)


def report_start(call: str, places: list[tuple[str, int]]) -> NoReturn:
    chain = [f"{file}:{line}: {linecache.getline(file, line).strip()}" for file, line in places]
    answer(starts_cuda=True, call=call, chain=chain)


def places_of(frame: FrameType | None) -> list[tuple[str, int]]:
    found = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(frame)]
    return [place for place in reversed(found) if not place[0].startswith(INTERNAL_FILES)]


def interceptor(call: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: report_start(call, places_of(inspect.currentframe()))


def watch_torch() -> None:
    try:
        import torch
    except ImportError:
        return
    cuda: Any = torch.cuda

    def count() -> int:  # torch's own falls back to CUDA where NVML is absent, as on a CPU machine
        return max(0, int(torch_private.count_amd_gpus() if torch.version.hip else torch_private.count_nvidia_gpus()))

    def is_available() -> bool:
        by_nvml = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
        return count() > 0 if by_nvml else interceptor("torch.cuda.is_available()")()

    cuda.device_count, cuda.is_available = count, is_available
    cuda.set_device = interceptor("torch.cuda.set_device()")
    torch_private.START_CUDA.apply(lambda _: interceptor("the first use of a CUDA device"))
    torch_private.replace_count_through_cuda(interceptor)
    if not torch.backends.cuda.is_built():  # a CUDA build asks torch.cuda
        torch.accelerator.is_available = is_available


def watch_ctypes() -> None:
    library: Any = ctypes.CDLL
    load, look_up = library.__init__, library.__getitem__

    def load_or_pretend(self: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        try:
            load(self, name, *args, **kwargs)
        except OSError:
            if "libcuda" not in str(name) or kwargs.get("mode") == os.RTLD_NOLOAD:
                raise
            load(self, None)
            self._name, self._pretended = name, True

    def look_up_or_intercept(self: Any, name: str) -> Any:
        if "libcuda" in str(self._name) and name.startswith("cu"):
            if name == "cuInit" or (name.startswith("cuda") and not name.endswith(_HARMLESS)):
                return interceptor(f"{name}()")
            if "_pretended" in vars(self):
                return lambda *args: 3  # CUDA_ERROR_NOT_INITIALIZED
        return look_up(self, name)

    library.__init__, library.__getitem__ = load_or_pretend, look_up_or_intercept


def watch_the_driver() -> None:
    seen = 0, 0
    frames: list[tuple[FrameType, int]] = []  # the line that each module under way has reached

    def on_line(frame: FrameType, event: str, arg: object) -> Any:
        nonlocal seen
        # A quick count of threads and open files: the driver adds to them when it starts.
        if seen != (now := (os.stat("/proc/self/task").st_nlink, os.stat("/proc/self/fd").st_size)):
            seen = now
            if cuda_has_started():
                report_start("native code", [(frame.f_code.co_filename, line) for frame, line in frames])
        if frames and frames[-1][0] is frame:
            frames.pop()
        if event != "return":
            frames.append((frame, frame.f_lineno))
        return on_line

    sys.settrace(lambda frame, event, arg: on_line if frame.f_code.co_name == "<module>" else None)


def target_of(text: str) -> Target:
    if ":" in text:
        return FunctionTarget.of(text)
    if text.endswith(".py"):
        return Target(file=text)
    if "." in text:
        try:
            Target(module=text).locate()
        except PayloadError:
            return FunctionTarget.of(text)
    return Target(module=text)


def main() -> NoReturn:
    request = json.load(sys.stdin)
    watch_torch()
    watch_ctypes()
    sys.path[:] = request["path"]
    del sys.argv[1:]
    try:
        target = target_of(request["target"])
        watch_the_driver()
        module = target.import_module()
        if isinstance(target, FunctionTarget):
            target.find_function(module)
    except PayloadError as error:
        sys.exit(str(error))
    answer(starts_cuda=False)


if __name__ == "__main__":
    _ANSWER = sys.argv[1]
    main()
