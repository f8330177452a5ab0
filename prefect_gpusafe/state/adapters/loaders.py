"""The adapters for loaders that the code gives to `resumable`, and reads by itself beside `loop.steps`."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from ..random_state import random_state_kept
from .base import Adapter, SavedPart, is_stateful


class LoaderAdapter(Adapter):
    """A loader, sampler or stream. Most of them put a loaded state aside until they are next iterated."""

    shows_its_restore = False
    _is_restored = _is_left_to_passes = False

    def restore(self, saved: SavedPart) -> None:
        super().restore(saved)
        self._is_restored = True

    def leave_to_passes(self) -> bool:
        """`loop.batches` has been given it too, and keeps its place. Returns whether it still holds a restored one."""
        was_restored, self._is_restored, self._is_left_to_passes = self._is_restored, False, True
        return was_restored


class TorchdataAdapter(LoaderAdapter):
    """Torchdata's StatefulDataLoader."""

    held: Any = None  # the state that counts while a batch is drawn that no step has had yet
    _had_ended = False  # The restored state is that of a pass with no batch left.

    def state(self) -> Any:
        """Returns the state without beginning a pass, which `state_dict` would do in the last epoch's order."""
        if self._is_left_to_passes:
            return {}
        if self.held is not None:
            return self.held
        return (self.part.next_iter_state or {}) if self.part._iterator is None else self.part.state_dict()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"has_ended": self._has_ended()}

    def restore(self, saved: SavedPart) -> None:
        """Restores the loader's state.

        If the replay has taken up the restored pass, the code holds its iterator, which must stay in place.
        """
        if not (self._is_restored and self.part._iterator is not None and not self.part._iterator._finished):
            super().restore(saved)
            self._had_ended = saved.description.get("has_ended", False)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Ends a restored pass that has no batch left, or the code's next epoch would get nothing."""
        yield
        if self._had_ended and self._has_ended():
            with random_state_kept():
                if self.part._iterator is None:
                    self.part._iterator = self.part._get_iterator()
                next(self.part._iterator, None)

    @property
    def drawn_batches(self) -> int:
        return 0 if self.part._iterator is None else int(self.part._iterator._num_yielded)

    @property
    def iterator(self) -> Any:
        """The iterator of the pass that the code is reading by itself, if any."""
        return None if self._is_left_to_passes else self.part._iterator

    def covered(self) -> list[Any]:
        """Returns the objects whose place the loader's own state has, while the code reads the loader by itself."""
        if self._is_left_to_passes or (self.part._iterator is None and not self.part.next_iter_state):
            return []
        inner = filter(is_stateful, (self.part.dataset, self.part.sampler, self.part.batch_sampler))
        return [*inner, *([] if self.iterator is None else [self.iterator])]

    @staticmethod
    @contextlib.contextmanager
    def holding(adapters: list["TorchdataAdapter"], states: list[Any]) -> Iterator[None]:
        """Makes the adapters give these older states.

        In `zip(loader, loop.steps(n))`, the loader is one batch ahead.
        """
        for adapter, state in zip(adapters, states, strict=False):
            adapter.held = state
        try:
            yield
        finally:
            for adapter in adapters:
                adapter.held = None

    def copy_of_state(self) -> Any:
        return copy.deepcopy(self.part.state_dict())

    def _has_ended(self) -> bool:
        iterator = self.part._iterator
        if self._is_left_to_passes or self.held is not None or iterator is None:
            return iterator is None and self._had_ended
        with contextlib.suppress(TypeError):  # A stream may have no length.
            return bool(iterator._finished or self.drawn_batches >= len(self.part))
        return bool(iterator._finished)
