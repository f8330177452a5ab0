"""Decides whether a boundary is safe, which it is if all that the code will still read can be kept."""

import contextlib
from collections.abc import Callable

from ..rank.context import RankContext
from ..snapshots.schedule import Pace
from .data.interference import Interference
from .state import State
from .variables.leaves import differing, digests_of
from .variables.route import Route, refusal

_Verdict = tuple[bool, str | None]  # whether to wait for a later boundary, and why this iterator has no safe one left
Reduce = Callable[[_Verdict, Callable[[_Verdict, _Verdict], _Verdict]], _Verdict]


class Safety:
    """Judges boundaries. All ranks call each method together, except those that only note something."""

    def __init__(
        self, route: Route, state: State, pace: Pace, context: RankContext, is_within_a_loop: Callable[[], bool]
    ) -> None:
        """`is_within_a_loop` says whether the code may come back to this iterator, for another pass."""
        self._route, self._gradients, self._context = route, state.gradients, context
        self._data = state.data
        self._pace, self._is_within_a_loop = pace, is_within_a_loop
        self._is_elastic = bool(context.assignment.job.options.most_elastic_workers)
        self._is_first = self._is_last = False
        self._work = 0  # the steps and epochs that this attempt has begun
        self._updates = -1  # as of the start of the last of those
        self._unsafe: object = None  # an iterator that has no safe boundary left

    @property
    def is_unsafe_to_the_end(self) -> bool:
        return self._unsafe is not None and self._unsafe is self._route.current

    def note_work(self) -> None:
        self._work, self._updates = self._work + 1, self._gradients.updates
        self._route.may_release = True

    def note_boundary(self, *, is_first: bool, is_last: bool) -> None:
        """Looks at the variables after 1, 2, 4 and so on steps, so that a refusal comes early and costs little."""
        self._is_first, self._is_last = is_first, is_last
        if self._work and not self._work & (self._work - 1) and not is_last:
            self._say(self._problem())

    def is_safe(self, interference: Interference | None, reduce: Reduce, *, is_to_finish: bool) -> bool:
        """`interference` is that of the pass whose boundary this is. The ranks agree on a safe one through `reduce`."""
        if self.is_unsafe_to_the_end:
            return False
        if self._data.reads_a_shard:
            self._unsafe = self._route.current
            self._context.channel.say_once(
                "A resume goes back to the start of its pass: Ray Data's order does not repeat."
            )
            return False
        if is_to_finish and self._is_first and self._is_within_a_loop():
            return False  # The code after a pass may need a step to have run.
        is_idle = self._gradients.updates == self._updates  # The last step has used none of the graphs that it built.
        waits = self._gradients.are_pending or (is_idle and self._route.holds_a_graph())
        waits |= bool(interference and interference.is_too_early)
        with contextlib.nullcontext() if waits else self._pace.safety_check():
            local = waits, None if waits else self._problem() or (interference.problem() if interference else None)
        waits, problem = reduce(local, lambda a, b: (a[0] or b[0], a[1] or b[1]))
        if self._is_elastic and not (waits or problem) and (name := self._differing_by_rank()):
            problem = self._judge_for_a_resize(name)
        if problem:
            self._unsafe = self._route.current
            self._say(problem)
        return not (waits or problem)

    def outlasts_a_resize(self) -> bool:
        return not self._differing_by_rank()

    def _problem(self) -> str | None:
        """Raises where there is no epoch whose start a resume could go back to."""
        problem, leg = self._route.problem(is_first=self._is_first), self._route.current
        if not problem or self._is_last:
            return problem
        is_only_pass = leg and leg.source is None and not self._route.epochs and not leg.problem_at_start
        if leg is self._route.epochs or (is_only_pass and not self._is_within_a_loop()):
            raise refusal(problem)
        return problem

    def _differing_by_rank(self) -> str | None:
        """Returns the name of a variable that differs between ranks. It waits for the GPU if one is there."""
        if self._context.world_size == 1:
            return None
        return next(
            iter(differing(self._context.peers.gather(digests_of(self._route.leaves(only_carried=True))))), None
        )

    def _judge_for_a_resize(self, name: str) -> str | None:
        """Returns why an elastic gang cannot resume here, if the start of the epoch is a better place.

        Where the variable differs there too, it only warns that the gang cannot change its size.
        """
        route = self._route
        if route.epochs and route.current is not route.epochs and route.epochs.epoch:
            at_start = digests_of(route.leaves_at_epoch_start())
            if not differing(self._context.peers.gather(at_start)):
                return f"`{name}` differs from rank to rank, and the gang may change its size"
        if self._context.rank == 0:
            self._context.channel.warn_once(
                f"This gang cannot change its size: `{name}` differs from rank to rank. It will not grow, and fails if "
                "it has to shrink. Reduce the variable over the ranks, or name it in loop.ignore()."
            )
        return None

    def _say(self, problem: str | None) -> None:
        if problem and self._route.has_a_safe_start:
            self._context.channel.warn_once(
                f"A resume goes back to the start of the epoch: {problem}. So a failure loses up to an epoch of work."
            )
        elif problem:
            self._context.channel.warn_once(
                f"A resume goes back to before this iterator's first pass: {problem}. So a failure loses all the work "
                "since then. Read it in a `for`, or within loop.epochs()."
            )
