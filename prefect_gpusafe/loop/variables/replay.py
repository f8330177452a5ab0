"""Takes the code of a resume along a saved route, and checks where it arrives."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...errors import StorageError
from ...rank.modes import default_modes
from ...state.random_state import random_state_kept, set_random_state
from ..position import Opened, Position
from . import kinds
from .breaks import Ends
from .legs import Leg, Stored, Waypoint
from .rebuilding import Terms
from .route import Route
from .walking import Node


class Replay:
    """Restores each waypoint as the code comes to it. Meanwhile the route is recorded anew for the next save."""

    def __init__(self, saved: Stored, route: Route, terms: Terms) -> None:
        self._saved, self._route, self._keeper, self._terms = saved, route, route.keeper, terms
        self._legs = saved["legs"]
        self._has_begun = self._has_passed_it = False
        self.step = 0  # the step that the code had come to at this point
        self._rewind_to(saved["entry"])
        route.entry = Waypoint(None, 0)

    def find(self, opened: Opened, *, by_site: bool) -> Stored | None:
        """Returns the saved leg that an iterator is the visit of."""
        legs = self._legs if len(opened.numbers) > 1 else self._saved["legs"]
        keys = [Opened.from_stored(leg["entered"]).key(by_site=by_site) for leg in legs]
        return legs[keys.index(key)] if (key := opened.key(by_site=by_site)) in keys else None

    @property
    def changed_by_rest(self) -> set[str]:
        """Which of the weights and the buffers the lines after the last iterator had changed."""
        return {kind for kind in ("weights", "buffers") if self._saved.get(f"rest_has_changed_{kind}")}

    def has_no_update_after(self, saved: Stored | None) -> bool:
        """Returns whether this iterator, or one before it, made the training's last update. It may not be known."""
        return bool(saved and saved["end"] and 0 < self._route.last_update <= saved["end"]["step"])

    def begin(self, leg: Leg, saved: Stored | None, *, is_passed_over: bool) -> None:
        if not self._has_begun:  # Like the given state, these come first. A waypoint may lack a write through `.data`.
            self.restore_old_tensors()
        self._has_begun = True
        if saved:
            leg.used_up_at = saved.get("used_up_at") if is_passed_over else None
            leg.break_ends = Ends(ends) if is_passed_over and (ends := saved.get("break_ends")) else None
            leg.steps_before, steps = saved.get("steps", (0, 0))
            leg.first_step = saved["end"]["step"] - steps if saved["end"] else 0
        self._route.phases.compare(pickle.loads(saved["settings"]) if saved and saved.get("settings") else {})
        # A late end lacks the places of the `for`s around it, so those come from its start.
        if saved and saved["begin"] and (not is_passed_over or saved.get("has_ended_late")):
            source = leg.source if self._terms.is_same_call else None  # Another call reads what it has made itself.
            self._keeper.restore(saved["begin"], leg.site, self._terms, source=source)
            self._route.begin_again(leg)

    def restore_old_tensors(self) -> None:
        self._keeper.restore_old_tensors(self._saved["at"], self._terms)

    def end_last_pass(self, leg: Leg) -> None:
        """The rest of that pass has run on the final state, so this restores what it had made of the variables then."""
        if record := self._saved.get("after_last_pass"):
            self._keeper.restore(record, leg.site[:1], self._terms, slots="none")

    def pass_over(self, leg: Leg, saved: Stored | None, target: Position) -> None:
        """Restores the variables that an iterator had ended with. For the last one, those are the position's own."""
        last: Stored | None = (
            {"record": self._saved["at"], "step": target.step, "random": None} if target.ended_by else None
        )
        if end := saved and (saved["end"] or last):
            self._has_passed_it |= end is last
            self._keeper.restore(end["record"], leg.site, self._terms)
            self._rewind_to(end)
        self._keeper.step, leg.has_ended_late = self.step, bool(saved and saved.get("has_ended_late"))
        self._route.end(leg, is_now=True)

    def enter_epoch(self, leg: Leg, saved: Stored | None) -> None:
        self._legs = saved["inner"] if saved else []
        if saved and saved["epoch"]:
            self._keeper.restore(saved["epoch"]["record"], leg.site, self._terms)
            self._rewind_to(saved["epoch"])

    def end_of(self, saved: Stored | None) -> Stored | None:
        """Returns the waypoint of an iterator's end, if the checkpoint is from the end of the block."""
        return saved["end"] if saved and self._saved["has_left"] else None

    def rewind_settings(self, waypoint: Stored) -> None:
        if settings := waypoint.get("settings"):
            self._route.phases.rewind(pickle.loads(settings))

    def rewind_modes_and_random_state(self, waypoint: Stored) -> None:
        """A new rank keeps the seeds that it was given, since it must not draw what another one does."""
        self._route.phases.rewind_modes(waypoint.get("modes", {}))
        if not self._terms.is_new_rank:
            _restore_random_state(waypoint)

    @contextlib.contextmanager
    def keeping_modes_and_random_state(self) -> Iterator[None]:
        """Keeps them as the rest of the last pass has left them, where other code had followed that."""
        modes, is_exact = self._route.phases.modes(), self._saved.get("after_last_pass") or self._terms.is_new_rank
        with contextlib.nullcontext() if is_exact else random_state_kept():
            yield
        self._route.phases.rewind_modes(modes)

    def is_exact_at(self, saved: Stored | None) -> bool:
        """Whether the saved variables are those of a boundary of this iterator, with the counts of its wrappers."""
        return bool(saved) and not self._saved["has_left"]

    def arrive(
        self,
        leg: Leg | None,
        saved: Stored | None,
        spare: Callable[[Node], bool] = lambda node: False,
        *,
        is_past_the_end: bool = False,
    ) -> None:
        """Restores the variables of the position. Without a leg, the code is at the end of the block."""
        site, record = leg.site if leg else (), self._saved["at"]
        if leg and (self._saved["has_left"] or self._has_passed_it):  # A later call goes on.
            if saved and saved["end"]:
                self._keeper.restore(saved["end"]["record"], site, self._terms, spare)
            if not is_past_the_end:
                self.restore_old_tensors()
        elif leg or self._saved["has_left"] or not self._has_begun:
            restored = self._keeper.restore(record, site, replace(self._terms, has_built=self._has_begun), spare)
            if self._terms.is_same_call and self._has_begun and (saved or not leg):
                self._check(leg, saved, restored.missing + self._keeper.undo_changes_of_tensors(site, restored.filled))
        self._keeper.note_arrival()

    def arrive_after_reading(self, leg: Leg, saved: Stored | None) -> Callable[[bool], None]:
        """Returns what to call once a loader has been read up to its place, with whether a thread reads ahead.

        Until then the variables are those of the pass's start. What such a thread has changed stays as it is.
        """
        before = self._keeper.walk_loader(leg.source)

        def arrive(reads_ahead: bool) -> None:
            walk = self._keeper.walk_loader(leg.source)
            now, then = walk.by_id, before.by_id
            moved = {key for key, node in now.items() if key not in then or _plain(then[key]) != _plain(node)}
            spared = {key for key in now if now[key].kind is kinds.STATEFUL or (reads_ahead and key in moved)}
            self.arrive(leg, saved, lambda node: id(node.value) in spared)

        return arrive

    def _check(self, leg: Leg | None, saved: Stored | None, missing: list[str]) -> None:
        """Raises unless the code has arrived by the same calls, and with the same live variables, as when it saved."""
        problem = self._saved["problem"]
        if leg and saved and saved["functions"] != leg.functions:
            problem = f"it has come to the iterator through {', '.join(leg.functions)}, and not as before"
        elif missing:
            problem = f"the code has not built `{missing[0]}` as before"
        if problem:
            raise StorageError(
                f"The resume cannot restore the variables: {problem}. Nothing was overwritten. If the variable does "
                'not matter to the training, call loop.ignore("its name").'
            )

    def _rewind_to(self, waypoint: Stored) -> None:
        """Restores what the code before the next iterator may use, beside its variables."""
        self.step = waypoint["step"]
        self.rewind_settings(waypoint)
        self._route.phases.rewind_modes(waypoint.get("modes", {}))
        _restore_random_state(waypoint)


@default_modes()
def _restore_random_state(waypoint: Stored) -> None:
    if waypoint["random"]:
        set_random_state(pickle.loads(waypoint["random"]))


def _plain(node: Node) -> dict[Any, Any]:
    return {key: id(member.value) if isinstance(member, Node) else member for key, member in node.members.items()}
