"""Looks at the variables of the code that is running now: to judge them, to record them, or to restore them."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from types import FrameType
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from ...common.redaction import Redactor
from ...rank import interpreter
from ...rank.interpreter import flow_of, offset_of
from ...rank.modes import default_modes, without_autograd
from ...state.checksums import checksums
from ...state.random_state import random_state_kept
from ...state.tensors import dense_parts, is_dense
from ..clocks import Clocks
from . import iterators, kinds
from .classifying import Classifier
from .kinds import View
from .rebuilding import Rebuilder, Terms
from .recording import CLONED_BYTES, Record, Recorder, Start, matters, signature_of, start_of, storage_of, unrestorable
from .scopes import SCOPE, SOURCE, Globals, Scope, Site, frame_scope, running_frames, source_scope
from .set_up import SetUpLines, is_set_once
from .values import Pickled, Run
from .walking import Baseline, Identities, Node, Origin, Path, Walk, name_of_path

Given = tuple[dict[Any, Any], list[Any], list[torch.Tensor]]
MOST_OBJECTS_OF_A_LOADER, MOST_BYTES_OF_A_LOADER = 10_000, 256 << 20
_NOT_SAVED_WHOLE = (
    *(kinds.TENSOR, kinds.ARRAY, kinds.MODULE, kinds.LIBRARY_MODULE, kinds.LOADER, kinds.LIBRARY_OBJECT),
    *(kinds.STATEFUL, kinds.CLASS, kinds.HANDLE, kinds.STAND_IN),
)

# Which slots may be read. At an iterator's end, that of its `for` is being freed. Just after the `for`, the outer
# ones are whole whatever instruction comes next. Later, any of them may be freed.
Slots = Literal["all", "outer", "outer, just after", "none"]
Frozen = list[tuple[torch.Tensor, tuple[int, ...]]]


class Keeper:
    def __init__(
        self,
        holder: FrameType,
        given: Callable[[], Given],
        end_set_up: Callable[[dict[str, LRScheduler]], None],
        redact: Redactor,
        *,
        is_resume: bool,
    ) -> None:
        """`holder` is the frame with the `with` block, which is being entered.

        `given` returns the parts of the state by name, all else that they keep, and their optimizers' parameters.
        `end_set_up` is called at the first iterator, with the schedulers that the code has by then, by their names.
        """
        interpreter.require_support()
        self.holder, self._given, self._end_set_up, self._redact = holder, given, end_set_up, redact
        self.entry = offset_of(holder)
        self._first_slot = flow_of(holder.f_code).slots_outside_with(self.entry)
        self._classifier = Classifier()
        self._classifier.own_packages.add(str(holder.f_globals.get("__name__")).partition(".")[0])
        self.globals = Globals(self._classifier)
        self.clocks, self.identities, self.ignored = Clocks(), Identities(), set[str]()
        self.step = 0
        self._runs: dict[int, Run] = {}
        self._baseline, self._set_once = Baseline(), dict[Path, Any]()
        self._set_up: SetUpLines | None = None  # from the first iterator on
        self._spoiled: frozenset[Hashable] = frozenset()  # what cannot be kept, and an iterator has made or moved
        self._of_loaders: set[Hashable] = set()  # what a loader has made for a pass, and will make again for the next
        walk = self._first_walk(())
        self._baseline.add(walk.nodes, walk.view)
        self._baseline.check_tensors(walk.view)
        self.first_schedulers = self._lasting_schedulers(walk, ())  # by their names, until the set-up ends
        # A replay may drop or change what the training had not, so a resume holds it all until it has arrived.
        self._held = [node.value for node in walk.nodes if node.kind is not SCOPE] if is_resume else []
        small = [
            (node, tensor)
            for node, tensor in walk.tensors()
            if is_resume and is_dense(tensor) and tensor.nbytes <= CLONED_BYTES
        ]
        with default_modes():
            self._first_values = {node.origin: tensor.to("cpu", copy=True) for node, tensor in small}

    def close(self) -> None:
        """Drops the frame and the baseline. The frame refers to the loop, and that cycle would keep the model alive."""
        self.note_arrival()
        del self.holder, self.first_schedulers, self._given, self._end_set_up, self._baseline, self._runs

    def note_arrival(self) -> None:
        self._held, self._first_values = [], {}

    def walk(
        self,
        site: Site,
        *,
        source: Any = None,
        keeps_source: bool = False,
        is_quick: bool = False,
        slots: Slots = "all",
    ) -> Walk:
        """Walks the variables that are live at a site. An empty site stands for the end of the block.

        `source` is the loader that is being read. Its inner iterators are not judged, since a resume reads it again.
        With `keeps_source`, the loader itself is walked like a variable.
        """
        scopes = [*self._scopes(site, slots), *([source_scope(source)] if keeps_source else [])]
        walk = self._walk(scopes, self._baseline, is_quick)
        unkept = [node for node in walk.nodes if node.kind.must_be_built or node.kind is iterators.WRAPPER]
        within = self.walk_loader(source).by_id if unkept and source is not None else {}
        for node in unkept:
            is_a_loaders = id(node.value) in within or self.identities.of(node.value) in self._of_loaders
            node.is_needed = matters(node) and not is_a_loaders
        return walk

    def note_iterator(self, site: Site) -> None:
        """At the first iterator, adds what the set-up has built to the baseline. Later calls do nothing."""
        if self._set_up:
            return
        self._set_up = SetUpLines(site, self._frames(site), self.entry)
        known = {scope.key: set(scope.members) for scope in self.globals.scopes()}
        walk = self._first_walk(site)
        self._end_set_up(self._lasting_schedulers(walk, site))
        self.first_schedulers = {}
        self._baseline.add(added := self._built_again(walk, known), walk.view)
        storages = {storage_of(node.value) for node in walk.nodes if node.kind is kinds.TENSOR and not node.origin}
        for node, tensor in walk.tensors():
            if node.origin and not _is_global(node, known):
                node.origin.is_saved = storage_of(tensor) not in storages - {None}
        if added:
            self.check_tensors()
            self._note_copies([node.origin for node in added if node.origin and node.origin.is_saved])
        walk = self.walk(site)
        self._set_once = self._set_up.values_of_this_process(self.start(walk).values, walk, self._frames(site))

    def start(self, walk: Walk) -> Start:
        return start_of(walk, self.identities, self._spoiled)

    def signature_at_end(self, walk: Walk, site: Site) -> frozenset[Hashable]:
        """Returns the signature at an iterator's end, without open files and what only its steps read."""
        live = {f" {name}" for call in site for name in flow_of(call.code).live_after_loop(call.offset)}

        def counts(node: Node) -> bool:
            scope, key = node.path[:2]
            return node.kind is not kinds.HANDLE and (scope[0] != "frame" or key in live or isinstance(key, int))

        return signature_of(walk, self.identities, counts)

    def problem(self, walk: Walk, start: Start) -> str | None:
        """Says which variable cannot be kept, if there is one."""
        return next((_describe(node) for node in unrestorable(walk, start, self.identities) if node.is_needed), None)

    def note_work(self, walk: Walk, start: Start, source: Any = None) -> None:
        """Notes what an iterator's steps have made or moved, which no later iterator may count on."""
        found = {self.identities.of(node.value): node for node in unrestorable(walk, start, self.identities)}
        within = self.walk_loader(source).by_id if found and source is not None else {}
        for identity, node in found.items():
            if id(node.value) in within:
                is_older = node.origin is not None or identity in start.paths
                (self._of_loaders.discard if is_older else self._of_loaders.add)(identity)
        self._spoiled = frozenset(found)

    def release(self, walk: Walk) -> None:
        self._baseline.release(walk)

    @default_modes()
    def record(self, walk: Walk, start: Start, *, is_waypoint: bool = False) -> tuple[Record, Frozen]:
        """Returns a record of the walk, and the tensors that it leaves out with the checksums that they must have."""
        recorder = Recorder(
            walk, start, self.identities, self.clocks, self._set_once, self._redact, is_waypoint=is_waypoint
        )
        record = recorder.run()
        unchanged = () if is_waypoint else recorder.unchanged
        return record, [
            pair for origin, tensor in unchanged for pair in zip(dense_parts(tensor), origin.sums or (), strict=False)
        ]

    def check_tensors(self) -> None:
        self._baseline.check_tensors(self._view(is_quick=False))

    def restore(
        self,
        stored: dict[str, Any],
        site: Site,
        terms: Terms,
        spare: Callable[[Node], bool] = lambda node: False,
        source: Any = None,
        slots: Slots = "all",
    ) -> Rebuilder:
        rebuilder = Rebuilder(stored, self._baseline, self._set_once, terms)
        if self._set_up and not terms.is_same_call:
            rebuilder.count_as_trained(self._set_up.results_since(self.walk(site, slots=slots), self._frames(site)))
        with random_state_kept(), without_autograd():
            rebuilder.restore(
                lambda: self.walk(site, source=source, keeps_source=source is not None, slots=slots), spare
            )
        return rebuilder

    def restore_old_tensors(self, stored: dict[str, Any], terms: Terms) -> None:
        with without_autograd():
            Rebuilder(stored, self._baseline, self._set_once, terms).restore_old_tensors()

    @default_modes()
    def undo_changes_of_tensors(self, site: Site, restored: Collection[Origin]) -> list[str]:
        """Undoes what a replay has done to tensors that the training had left alone. Names those without a copy."""
        walk = self.walk(site)
        unsaved = [(node, tensor) for node, tensor in walk.tensors() if node.is_needed and node.origin not in restored]
        known = [(node, tensor, node.origin.sums) for node, tensor in unsaved if node.origin and node.origin.sums]
        found = iter(checksums([part for _, tensor, _ in known for part in dense_parts(tensor)]))
        changed = [(node, tensor) for node, tensor, sums in known if [next(found) for _ in dense_parts(tensor)] != sums]
        for node, tensor in changed:
            if node.origin in self._first_values:
                tensor.copy_(self._first_values[node.origin])
        return [name_of_path(node.path) for node, _ in changed if node.origin not in self._first_values]

    def is_worth_keeping(self, source: Any) -> bool:
        """Returns whether to save a loader that the block has made.

        It may hold the model's predictions or rollouts, which a resume would compute from later weights. So it is
        saved, unless it is as large as a shard of the data.
        """
        if source is None or self._baseline.origin_of(source):
            return False
        walk = self.walk_loader(source)
        young = [node for node in walk.nodes if not node.origin]
        older = {storage_of(tensor) for node, tensor in walk.tensors() if node.origin}
        size = sum(
            part.nbytes
            for node, tensor in walk.tensors()
            if storage_of(tensor) not in older
            for part in dense_parts(tensor)
        )
        has_a_large_pickle = any(
            type(member) is Pickled and not member.small for node in young for member in node.members.values()
        )
        return len(young) <= MOST_OBJECTS_OF_A_LOADER and size <= MOST_BYTES_OF_A_LOADER and not has_a_large_pickle

    def _note_copies(self, made: list[Origin]) -> None:
        """Finds the set-up's copies of the restored weights, such as a reference model. They are no new settings."""
        if self._held and (made := [origin for origin in made if origin.sums]):
            parts, covered, _ = self._given()
            given = set(checksums([part for value in (*parts.values(), *covered) for part in dense_parts(value)]))
            for origin in made:
                origin.is_copy_of_state = given.issuperset(origin.sums or ())

    def _built_again(self, walk: Walk, known: dict[Any, set[Any]]) -> list[Node]:
        """Returns what the set-up has made, and is too large or too much a library's to be saved whole."""
        found: dict[Node, None] = {}
        for node in walk.nodes:
            if node.kind is SCOPE or self._baseline.origin_of(node.value) or iterators.is_iterator(node.value):
                continue
            is_large = node.kind in _NOT_SAVED_WHOLE or isinstance(node.value, Dataset)
            is_large &= node.kind is not kinds.ARRAY or "values" not in node.members
            if is_large or node.parent in found or _is_global(node, known):
                found[node] = None
        return list(found)

    def _lasting_schedulers(self, walk: Walk, site: Site) -> dict[str, LRScheduler]:
        """Leaves out those that a loop makes anew for each of its passes."""
        return {
            name_of_path(node.path): node.value
            for node in walk.nodes
            if issubclass(type(node.value), LRScheduler)
            and (self._baseline.origin_of(node.value) or is_set_once(site, node.path, self.entry))
        }

    def _first_walk(self, site: Site) -> Walk:
        """Walks without a baseline."""
        for _, frame, _ in self._frames(site):
            self.globals.note_frame(frame)
        return _with_all_globals(lambda: self._walk(self._scopes(site, "all"), None, is_quick=False), self.globals)

    def _walk(self, scopes: list[Scope], baseline: Baseline | None, is_quick: bool) -> Walk:
        view = self._view(is_quick=is_quick, given=(all_given := self._given()))
        view.cells = {
            (scope.key, name): cell
            for scope in scopes
            if scope.holder
            for name, cell in interpreter.cells_of(scope.holder).items()
        }
        given = Scope(("given",), {f" {name}": part for name, part in all_given[0].items()}, ())
        given.members |= {("parameter", index): parameter for index, parameter in enumerate(view.optimized.values())}
        walk = Walk([*scopes, *self.globals.scopes(), given], self._classifier, view, baseline, self.ignored)
        self._runs = view.runs
        return walk

    def _view(self, *, is_quick: bool, given: Given | None = None) -> View:
        parts, kept, optimized = given or self._given()
        by_id = {id(part): part for part in (*parts.values(), *kept)}
        view = View(
            by_id, {id(parameter): parameter for parameter in optimized}, self.step, is_quick, earlier_runs=self._runs
        )
        view.codes, view.is_old = self.globals.codes, lambda value: self._baseline.origin_of(value) is not None
        return view

    def walk_loader(self, source: Any) -> Walk:
        """Walks a loader and all that it holds."""
        return Walk([source_scope(source)], self._classifier, self._view(is_quick=True), self._baseline, ())

    def walk_objects(self, objects: Mapping[str, Any]) -> Walk:
        """Walks some objects by their names, and the globals that their code uses."""
        members = {f" {name}": value for name, value in objects.items()}
        scope, used = Scope(SOURCE, members, members.keys()), Globals(self._classifier)
        return _with_all_globals(
            lambda: Walk([scope, *used.scopes()], self._classifier, View({}, {}), None, self.ignored), used
        )

    def _frames(self, site: Site) -> Iterator[tuple[int, FrameType, int]]:
        """Yields each frame of a site that is still running, with its depth and its offset there.

        The walk finds a generator's frame through what holds the generator.
        """
        running = {id(frame): frame for frame in running_frames(self.holder)}
        if not site and running:
            yield 0, self.holder, offset_of(self.holder)
        calls = [call for index, call in enumerate(site) if not (index and interpreter.is_generator(call.code))]
        for depth, call in enumerate(calls):
            anew = (frame for frame in running.values() if call.hands_items_on and frame.f_code is call.code)
            if (frame := next(anew, running.get(call.frame_id))) and frame.f_code is call.code:
                del running[id(frame)]
                yield depth, frame, call.offset

    def _scopes(self, site: Site, slots: Slots) -> list[Scope]:
        scopes, frames = [], list(self._frames(site))
        for depth, frame, offset in frames:
            flow = flow_of(frame.f_code)
            has_own = frame is frames[-1][1] and flow.operation(offset) == "FOR_ITER"
            end = flow.slots(offset) - (has_own and slots != "all")
            if not (has_own and slots == "outer, just after"):
                end = min(end, flow.slots(offset_of(frame)))
            read = range(0 if depth else self._first_slot, 0 if slots == "none" else end)
            scopes.append(
                frame_scope(
                    depth, frame, offset, read, () if depth else self._first_objects(frame), has_ended=slots != "all"
                )
            )
        return scopes

    def _first_objects(self, frame: FrameType) -> list[str]:
        """Returns the variables that still hold what they held at first. The caller may read those objects later."""
        first = self._baseline.scopes.get(("frame", 0, frame.f_code.co_qualname))
        objects = [(key[1:], member) for key, member in first.members.items() if isinstance(key, str)] if first else []
        return [
            name
            for name, member in objects
            if isinstance(member, Origin) and member.get() is interpreter.read_variable(frame, name)
        ]


def _with_all_globals(walk: Callable[[], Walk], used: Globals) -> Walk:
    """Repeats a walk until the functions that it finds use no further globals."""
    while True:
        found, known = walk(), used.size
        for node in found.nodes:
            used.note(node.value)
        if used.size == known:
            return found


def _is_global(node: Node, known: dict[Any, set[Any]]) -> bool:
    """Returns whether a global leads to it that was found only now, through an object that the set-up has made."""
    scope, key = node.path[:2]
    return scope[0] == "module" and key not in known.get(scope, ())


def _describe(node: Node) -> str:
    name, kind = name_of_path(node.path), type(node.value).__name__
    subject = f"`{name}`" if " " not in name else f"an iterator that {node.path[0][-1]} is reading"
    if node.kind in (kinds.FUNCTION, kinds.STAND_IN):
        return f"{subject} is a {'function' if node.kind is kinds.FUNCTION else 'loop.batches()'} from an earlier epoch"
    return f"{subject} is a half-read iterator ({kind})" if " " not in name else f"{subject} is half read ({kind})"
