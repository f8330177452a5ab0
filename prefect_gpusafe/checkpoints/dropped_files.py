"""Finds what an unsharded save would lose. Only rank 0's folder counts there, and other ranks may write the same."""

from collections import defaultdict
from collections.abc import Iterable

from ..errors import StorageError
from .format import Marker, RankSave


class DroppedFiles:
    """Follows one attempt's saves. Ranks may skip some, so a file counts as kept if rank 0 has it at that step."""

    def __init__(self) -> None:
        self._kept: defaultdict[int, set[str]] = defaultdict(set)  # by step
        self._saved: set[str] = set()  # the URIs of rank 0's saves
        self._waiting: defaultdict[str, list[tuple[RankSave, set[str]]]] = defaultdict(list)  # by URI

    def note_marker(self, marker: Marker) -> None:
        if (part := marker.part).writers == 1:
            self._kept[part.step].update(marker.files)
            self._saved.add(part.uri)
            self._judge(part.uri)

    def note_dropped(self, part: RankSave, names: Iterable[str]) -> None:
        self._waiting[part.uri].append((part, set(names)))
        if part.uri in self._saved:
            self._judge(part.uri)

    def require_none(self) -> None:
        for uri in list(self._waiting):
            self._judge(uri)

    def _judge(self, uri: str) -> None:
        for part, names in self._waiting.pop(uri, ()):
            if lost := sorted(names - self._kept[part.step]):
                raise StorageError(
                    f"Rank {part.rank} wrote {lost[0]!r} into the checkpoint of step {part.step}, but only rank 0's "
                    "folder counts, and that has no such file. Call save_checkpoint with sharded=True on all ranks, "
                    "or write only on rank 0."
                )
