"""Labels a fit by the place in the code at which it begins, and finds the saved fit that has this label.

The order in which fits begin does not tell them apart, since a retry may skip those that it knows to be finished.
A label holds only digests.
"""

import argparse
import contextlib
import dataclasses
import inspect
import linecache
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from ..errors import GPUSafeError, StorageError
from ..task.targets import FunctionTarget, ScriptTarget
from . import interpreter
from .importing import is_users_file
from .interpreter import flow_of, offset_of

Label = dict[str, Any]

MOST_ITEMS = 64


class SavedFit(NamedTuple):
    label: Label | None  # Older checkpoints have none, and another target's says nothing about this code.
    has_ended: bool
    is_same_call: bool


def label_here(target: FunctionTarget | ScriptTarget) -> Label:
    package = target.module and target.module.partition(".")[0]  # It counts as the user's even where it is installed.
    frames = _running_frames(package)
    users = [frame for frame in frames if _is_users(frame, package)]
    lines = {frame.f_code.co_filename: linecache.getlines(frame.f_code.co_filename) for frame in users}
    items, hints = list[str](), list[str]()
    with contextlib.suppress(GPUSafeError):  # A framework's fit also runs on a Python whose frames cannot be read.
        interpreter.require_support()
        for frame in users:
            items += _values(frame, flow_of(frame.f_code).targets_around(offset_of(frame)))
        for frame in () if items else _from_first_repeat(frames):
            hints += _values(frame, sorted(flow_of(frame.f_code).live(offset_of(frame)))) if frame in users else ()
    return {
        "target": _digest(target.short_name),
        "code": _digest(list(lines.values())),
        "site": _digest([(frame.f_code.co_name, frame.f_lineno) for frame in users]),
        "text": _digest([linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() for frame in users]),
        "items": _digest(items),  # those of the `for`s around it
        "hints": _digest(hints),  # Where something else repeats it, these are its variables. They may be a process's.
    }


def find_saved(label: Label, saved: Mapping[int, SavedFit]) -> int | None:
    """Returns the id of the saved fit that is this one. `saved` has those that have not begun yet, in order. Pure."""

    def is_same(fit: SavedFit) -> bool:
        then = fit.label or {}
        if then.get("items") != label["items"]:
            return False
        if then["code"] != label["code"]:  # An edit moves the lines.
            return bool(then["text"] == label["text"])
        return then["site"] == label["site"] and (then["hints"] == label["hints"] or not fit.is_same_call)

    if not saved:
        return None
    first_id, first = next(iter(saved.items()))
    if not first.label or (same := next((key for key, fit in saved.items() if is_same(fit)), None)) is not None:
        return same if first.label else first_id
    if first.label["items"] != label["items"]:
        return None
    if not first.has_ended or first.label["code"] != label["code"]:  # Code skips only what has ended.
        return first_id
    if not first.is_same_call:
        raise StorageError(
            "The checkpoint to go on from was saved by a fit that began in another line of this code, so it may be "
            "another model's. Nothing was overwritten. Let the code take the same way to it, or use another "
            "checkpoint_key."
        )
    return None


def _running_frames(package: str | None) -> list[FrameType]:
    """Returns this thread's frames from the user's outermost to the user's innermost."""
    frames, frame = [], inspect.currentframe()
    while frame:
        frames.append(frame)
        frame = frame.f_back
    users = [index for index, frame in enumerate(frames) if _is_users(frame, package)]
    return frames[users[0] : users[-1] + 1][::-1] if users else []


def _is_users(frame: FrameType, package: str | None) -> bool:
    module = str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__"))
    return is_users_file(frame.f_code.co_filename) or module.partition(".")[0] == package


def _from_first_repeat(frames: list[FrameType]) -> list[FrameType]:
    """Returns the frames from the first that may come here again, as by a `while`, by `map` or in a library."""
    for index, frame in enumerate(frames):
        flow, offset = flow_of(frame.f_code), offset_of(frame)
        gathers = flow.is_call(offset) and not interpreter.waits_in_plain_sight(frame, for_an_item=False)
        if gathers or flow.operation(offset) == "FOR_ITER" or flow.may_repeat(offset):
            return frames[index:]
    return []


def _values(frame: FrameType, names: Iterable[str]) -> list[str]:
    return list(filter(None, (_plain(interpreter.read_variable(frame, name), depth=3) for name in names)))


def _plain(value: Any, depth: int) -> str:
    """Describes what is plain in a value, but for readings of a clock. Anything else gives no text."""
    if isinstance(value, float) and (value > 1e9 or 1000 < value <= time.monotonic()):
        return ""
    if isinstance(value, int | float | str | PurePath) or (_is_numpys(value) and value.ndim == 0):
        return repr(value)
    if dataclasses.is_dataclass(type(value)) or isinstance(value, argparse.Namespace | SimpleNamespace):
        value = getattr(value, "__dict__", None)
    items: Any = list(value.values()) if isinstance(value, dict) else value
    if _is_numpys(items):  # such as the indices of a fold
        items = items.ravel()[:MOST_ITEMS].tolist()
    if not (depth and isinstance(items, list | tuple)):
        return ""
    return ",".join(filter(None, (_plain(item, depth - 1) for item in items[:MOST_ITEMS])))


def _is_numpys(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "ravel")


def _digest(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
