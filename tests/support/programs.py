"""A grammar of training programs, and the disturbances under which each must end as it does undisturbed.

A program is Python source. `moment()` stands between any two of its statements, and is where a disturbance strikes.
"""

import contextlib
import itertools
import linecache
import tempfile
import textwrap
import warnings

import torch
from hypothesis import strategies as st
from in_process import ask, next_attempt

PRELUDE = """\
def program(me, moment):
    torch.manual_seed(0)
    w, trace, results = torch.nn.Parameter(torch.ones(2)), torch.zeros((), dtype=torch.long), []
    optimizer = torch.optim.SGD([w], lr=0.01, momentum=0.5)
"""


def note(trace, value):
    """The trace depends on everything that was noted, on its order, and on the random state at each time."""
    trace.fill_((31 * int(trace) + int(torch.as_tensor(value).sum()) + int(torch.randint(100, ()))) % 1_000_003)


def bar(iterator):
    """As tqdm does."""
    yield from iterator


def block(head, *bodies):
    return [head, *(f"    {line}" for body in bodies for line in body)]


def with_moments(statements):
    return [line for statement in statements for line in (*statement, "moment()")]


def statements(element, least=1, most=3):
    return st.lists(element, min_size=least, max_size=most).map(with_moments)


def one_line(*choices):
    return st.sampled_from(choices).map(lambda line: [line])


CHANGES = one_line("note(trace, 1)", "w.data.mul_(0.9)", "torch.rand(1)", "w.requires_grad_(True)")
SAVE = one_line("loop.save()", "loop.save({'loss': 1.0})")
IN_A_STEP = st.sampled_from(["loop.step % 2 == 0", "loop.step % 3 == 0", "int(trace) % 3 == 0", "index == 2"])
CLEARING = st.sampled_from(["optimizer.zero_grad()", "optimizer.zero_grad(set_to_none=False)", "w.grad = None"])
BACKWARD = "(w * w * torch.rand(2)).sum().backward()"
UNHIDE = "w.grad, hidden = sum(hidden), []"
LEAVES_GRADIENTS = "# It leaves the gradients."


@st.composite
def updates(draw):
    """Gradients are cleared before or after each step, or accumulated by the loop's step or by `enumerate`."""
    clear, way = draw(CLEARING), draw(st.sampled_from(["before", "after", "loop.step", "(index + 1)", "index"]))
    if way == "before":
        return [clear, BACKWARD, "moment()", f"optimizer.step()  {LEAVES_GRADIENTS}"]
    if way == "after":
        return [BACKWARD, "optimizer.step()", "moment()", clear]
    is_last, step = f"if {way} % {draw(st.integers(2, 3))} == 0:", ["optimizer.step()", clear]
    if draw(st.booleans()):
        return [BACKWARD, *block(is_last, step)]
    # As FSDP2 does without sync, it keeps the sum where the loop cannot see it.
    return [BACKWARD, "hidden.append(w.grad)", "w.grad = None", *block(is_last, [UNHIDE, *step])]


@st.composite
def for_loop(draw, name, variables, iterator, body):
    """The iterator may have a name, which keeps it alive after a `break`, and may be within a progress bar."""
    iterator = draw(st.sampled_from([iterator, f"bar({iterator})"]))
    iterator = f"enumerate({iterator})" if "," in variables else iterator
    if draw(st.booleans()):
        return [f"{name} = {iterator}", *block(f"for {variables} in {name}:", body)]
    return block(f"for {variables} in {iterator}:", body)


@st.composite
def inner_fit(draw):
    """As for a fold. Its result goes into the outer state."""
    body = ["note(own, item)", "moment()", *draw(st.sampled_from([[], ["inner.save()"], ["if int(own) % 2: break"]]))]
    steps = block(f"for item in inner.steps({draw(st.integers(1, 3))}):", body)
    return ["own = trace.clone()", *block("with me.resumable(own=own) as inner:", steps), "note(trace, own)"]


@st.composite
def step_loop(draw):
    count = draw(st.integers(1, 4))
    iterator = draw(st.sampled_from([f"loop.steps({count})", f"loop.batches(range({2 * count - 1}), 2)"]))
    leave = st.builds(lambda when, how: block(f"if {when}:", [how]), IN_A_STEP, st.sampled_from(["break", "continue"]))
    trains = with_moments(draw(st.lists(updates(), max_size=1)))  # Without it, this is a validation.
    rest = draw(statements(st.one_of(CHANGES, SAVE, leave, leave, CHANGES, inner_fit()), least=0, most=2))
    body = ["note(trace, item)", "moment()", *trains, *rest]
    return ["hidden = []", *draw(for_loop("steps", "index, item", iterator, body))]


@st.composite
def epoch_loop(draw):
    sometimes = st.builds(lambda rest, loop: block(f"if epoch % 2 == {rest}:", loop), st.integers(0, 1), step_loop())
    body = draw(statements(st.one_of(step_loop(), sometimes, CHANGES, SAVE, inner_fit())))
    early_stop = draw(st.sampled_from([[], ["if epoch == 1: break"], ["if int(trace) % 2: break"]]))
    return draw(for_loop("epochs", "epoch", f"loop.epochs({draw(st.integers(1, 3))})", [*body, *early_stop]))


@st.composite
def fit(draw):
    repeated = step_loop().map(lambda loop: block("for _ in range(2):", loop))
    loops = st.one_of(step_loop(), epoch_loop(), epoch_loop(), repeated)
    first = st.one_of(
        loops, loops, st.builds(block, st.integers(2, 6).map("while loop.step < {}:".format), step_loop())
    )
    around = statements(st.one_of(CHANGES, SAVE), least=0, most=1)
    body = draw(around) + with_moments([draw(first)]) + draw(statements(st.one_of(loops, CHANGES, SAVE), 0, 1))
    head = "with me.resumable(w=w, trace=trace, optimizer=optimizer) as loop:"
    return [*block(head, body), "results.append((loop.step, w.tolist(), int(trace)))", "moment()"]


@st.composite
def programs(draw):
    body = [line for one in [draw(fit()) for _ in range(draw(st.sampled_from([1, 1, 1, 2])))] for line in one]
    return PRELUDE + textwrap.indent("\n".join([*body, "return results, torch.rand(1).item()"]), "    ") + "\n"


class Killed(BaseException):
    pass


class Program:
    def __init__(self, source):
        self.source, file = source, "<a generated program>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), names := {"torch": torch, "note": note, "bar": bar})
        self._function = names["program"]
        with self._storage() as folder:
            self.undisturbed, self.moments = self._attempt(next_attempt(folder))

    @property
    def clears_in_two_ways(self):
        """Only then can gradients that one step has used reach another."""
        return 0 < self.source.count(LEAVES_GRADIENTS) < self.source.count("optimizer.step()")

    def disturbed(self, kind, moment, *, with_snapshots):
        """A save at the boundary after each of the last few moments stands for the timed snapshots."""

        def strike(me, now):
            if with_snapshots and moment - 4 <= now <= moment:
                ask(me, "save")
            if now == moment and kind == "kill":
                raise Killed
            if now == moment:
                ask(me, {"preemption": "interrupt", "stop": "finish"}[kind])

        with self._storage() as folder:
            with contextlib.suppress(Killed, SystemExit):
                result, _ = self._attempt(next_attempt(folder), strike)
                if kind == "stop" and result == self.undisturbed:  # The stop came too late to change anything.
                    return result
            return self._attempt(next_attempt(folder, call="later" if kind == "stop" else "a"))[0]

    def _attempt(self, me, strike=lambda me, now: None):
        counter = itertools.count()
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "The resume lacks the gradients")
            return self._function(me, lambda: strike(me, next(counter))), next(counter)

    def _storage(self):
        return tempfile.TemporaryDirectory(dir="/dev/shm", prefix="tests-programs-")
