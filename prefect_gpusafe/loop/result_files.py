"""Keeps the work that a resume does again from spoiling the files that the code writes by itself.

A replay runs with later weights than its lines once had, so what it writes must not replace a file. A step or an epoch
that is done again appends the same row once more, so that exact repeat is taken out. Nothing else is removed.
"""

import builtins
import contextlib
import functools
import io
import os
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from .clocks import Clocks

MOST_FILES = 64
SEARCHED_BYTES = 1 << 20


class ResultFiles:
    def __init__(self) -> None:
        self._clocks = Clocks()
        self._process = os.getpid()  # A loader's worker inherits the patches.
        self._appended: dict[str, weakref.ref[IO[Any]]] = {}
        self._rewritten: dict[str, weakref.ref[IO[Any]]] = {}
        self._suffix = f".replay-{secrets.token_hex(4)}"
        self._saved_sizes: dict[str, int] | None = None  # None unless this is a resume
        self._repeats: dict[str, range] = {}  # the bytes of each file that were appended after the saved position
        self._open: dict[str, tuple[int, bool]] = {}  # the size before each append, and whether it is a replay's

    def sizes(self) -> dict[str, int]:
        """Returns how far each file had come at this point of the training."""
        self.drop_repeats()
        found = {
            path: os.path.getsize(path) for path in self._appended if self._is_closed(path) and os.path.isfile(path)
        }
        ahead = {path: repeat.start for path, repeat in self._repeats.items() if repeat}
        return (self._saved_sizes or {}) | found | ahead

    def restore(self, sizes: dict[str, int]) -> None:
        self._saved_sizes = sizes

    @contextlib.contextmanager
    def watching(self, is_replay: Callable[[], bool], is_past_set_up: Callable[[], bool]) -> Iterator[None]:
        """Patches `open` and `torch.save` within the block.

        Only code after the set-up is kept from rewriting a file. The set-up may rightly do so, as for its process's id.
        """
        real_open, real_save = builtins.open, torch.save

        @functools.wraps(real_open)
        def watched_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            if not isinstance(file, str | os.PathLike) or os.getpid() != self._process:
                return real_open(file, mode, *args, **options)
            if "w" in mode and is_replay() and self._is_older(file) and is_past_set_up():
                path = os.path.realpath(file)
                opened = real_open(f"{path}{self._suffix}", mode, *args, **options)
                self._rewritten[path] = weakref.ref(opened)
                return opened
            if "a" not in mode:
                return real_open(file, mode, *args, **options)
            self.drop_repeats()
            opened = real_open(file, mode, *args, **options)
            self._note_append(os.path.abspath(file), opened, is_replay() and is_past_set_up())
            return opened

        @functools.wraps(real_save)
        def watched_save(obj: Any, f: Any, *args: Any, **options: Any) -> None:
            if not (is_replay() and isinstance(f, str | os.PathLike) and self._is_older(f)):
                real_save(obj, f, *args, **options)

        builtins.open = io.open = watched_open
        torch.save = watched_save
        try:
            yield
        finally:
            builtins.open = io.open = real_open
            torch.save = real_save
            self.note_arrival()
            self.drop_repeats()

    def note_arrival(self) -> None:
        """Deletes the temporary files that the replay wrote to. One that is still open replaces its real file."""
        for path, opened in self._rewritten.items():
            if getattr(opened(), "closed", True):
                os.remove(f"{path}{self._suffix}")
            else:
                os.replace(f"{path}{self._suffix}", path)
        self._rewritten = {}

    def drop_repeats(self) -> None:
        """Truncates each file that has been closed, if what was appended only repeats what it already had."""
        for path, (size, in_replay) in list(self._open.items()):
            if self._is_closed(path):
                del self._open[path]
                with contextlib.suppress(OSError), io.FileIO(path, "r+") as file:
                    file.seek(size)
                    if self._is_a_repeat(path, file, size, file.readall(), in_replay):
                        file.truncate(size)

    def _is_older(self, path: str | os.PathLike[str]) -> bool:
        return os.path.isfile(path) and not self._clocks.has_made(path)

    def _is_closed(self, path: str) -> bool:
        return getattr(self._appended[path](), "closed", True)

    def _note_append(self, path: str, opened: IO[Any], in_replay: bool) -> None:
        if not os.path.isfile(path) or (path not in self._appended and len(self._appended) >= MOST_FILES):
            return
        self._appended[path], size = weakref.ref(opened), os.path.getsize(path)
        if self._saved_sizes is not None:
            repeat = self._repeats.setdefault(path, range(self._saved_sizes.get(path, 0), size))
            if repeat or in_replay:
                self._open[path] = size, in_replay

    def _is_a_repeat(self, path: str, file: io.FileIO, size: int, added: bytes, in_replay: bool) -> bool:
        if in_replay:
            start = file.seek(max(0, size - SEARCHED_BYTES))
            return added in file.read(size - start)
        repeat = self._repeats[path]
        file.seek(repeat.start)
        is_same = len(added) <= len(repeat) and file.read(len(added)) == added
        self._repeats[path] = repeat[len(added) :] if is_same else range(0)
        return is_same
