"""A grammar of training programs, and the disturbances under which each must end as it does undisturbed.

A program is Python source. `moment()` stands between any two of its statements, and is where a disturbance strikes.
It uses variables, helpers, classes and wrappers as it likes. Only one with HALF_READ in it may be refused.
"""

import contextlib
import linecache
import re
import sys
import tempfile
import textwrap
import threading
import types
import warnings

from hypothesis import strategies as st
from in_process import ask, next_attempt

PRELUDE = """\
import collections, copy, itertools
import numpy, torch

calls = 0

def note(trace, value):
    # The trace depends on everything that was noted, on its order, and on the random state at each time.
    trace.fill_((31 * int(trace) + int(torch.as_tensor(value).sum()) + int(torch.randint(100, ()))) % 1_000_003)

def bar(iterator):
    yield from iterator

class Bar:
    # As tqdm does, it keeps its iterator when a `for` over it is left.
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        for item in self.iterator:
            yield item

def one_ahead(iterator):
    held = collections.deque()
    for item in iterator:
        held.append(item)
        if len(held) > 1:
            yield held.popleft()
    yield from held

def count_a_call():
    global calls
    calls += 1
    return calls

def endless(size):
    while True:
        order = torch.randperm(size)
        for index in range(size):
            yield order[index]

class Meter:
    made = 0

    def __init__(self):
        Meter.made += 1
        self.total = self.count = 0

    def add(self, value):
        self.total, self.count = self.total + int(torch.as_tensor(value).sum()), self.count + 1
        return self.total

class Wrapper:
    def __init__(self, iterable):
        self.iterator, self.given = iter(iterable), 0

    def __iter__(self):
        return self

    def __next__(self):
        self.given += 1
        return next(self.iterator) + self.given

def program(me):
    torch.manual_seed(0)
    w, trace, results = torch.nn.Parameter(torch.ones(2)), torch.zeros((), dtype=torch.long), []
    optimizer = torch.optim.SGD([w], lr=0.01, momentum=0.5)
    schedule, average = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), torch.zeros(2)
    done, total, best, name, ahead, meter, hidden = 0, 0, None, "first", torch.zeros(1), Meter(), []
    history, recent, seen = collections.defaultdict(list), collections.deque(maxlen=2), set()
    generator, counter = numpy.random.default_rng(0), itertools.count()
    stream, cycle = endless(3), itertools.cycle([1, 2])
    loader = torch.utils.data.DataLoader(range(5), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    enclosed = 0

    def enclose():
        nonlocal enclosed
        enclosed += 1
        return enclosed

"""
SHARED = "done, total, best, name, ahead, meter, hidden"
OUTCOME = (
    "(loop.step, w.tolist(), int(trace), average.tolist(), done, total, best and best['w'].tolist(), name, "
    "meter.total, copy.deepcopy(dict(history)), list(recent), sorted(seen), calls, enclosed, Meter.made)"
)
ROUNDS = 3
HALF_READ = "note(trace, next(cycle))"


def block(head, *bodies):
    return [head, *(f"    {line}" for body in bodies for line in body)]


def with_moments(statements):
    return [line for statement in statements for line in (*statement, "moment()")]


def statements(element, least=1, most=3):
    return st.lists(element, min_size=least, max_size=most).map(with_moments)


def one_line(*choices):
    return st.sampled_from(choices).map(lambda line: [line])


OF_THE_STATE = one_line("note(trace, 1)", "w.data.mul_(0.9)", "torch.rand(1)", "w.requires_grad_(True)")
OF_VARIABLES = one_line(
    "total += int(trace) % 7",
    "note(trace, total)",
    "note(trace, meter.add(int(trace) % 5))",
    "meter = Meter()",
    "note(trace, count_a_call())",
    "note(trace, enclose())",
    "note(trace, generator.integers(9))",
    "note(trace, next(counter))",
    "note(trace, next(stream))",
    "note(trace, ahead); ahead = torch.randint(9, (2,))",
    "schedule.step()",
    "optimizer.param_groups[0]['lr'] *= 0.9",
    "optimizer.param_groups[0].update(lr=0.02, momentum=0.25)",
    "average.data.lerp_(w.data, 0.5)",
    "best = {'w': w.detach().clone()} if int(trace) % 2 else best",
    "name = f'at {int(trace)}' if done else name",
    "history[int(trace) % 2].append(len(name))",
    "recent.append(int(trace)); seen.add(int(trace) % 4)",
)
CHANGES = st.one_of(OF_THE_STATE, OF_VARIABLES, OF_VARIABLES)
SAVE = one_line("loop.save()", "loop.save({'loss': 1.0})")
IN_A_STEP = st.sampled_from(
    ["loop.step % 2 == 0", "loop.step % 3 == 0", "int(trace) % 3 == 0", "index == 2", "done == 4"]
)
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


WRAPPERS = ["{}", "{}", "bar({})", "Bar({})"]
WRAPPERS_OF_STEPS = [*WRAPPERS, "map(abs, {})", "Wrapper({})", "one_ahead({})"]
WRAPPERS_IN_AN_EPOCH = [*WRAPPERS_OF_STEPS, "itertools.islice({}, 2)"]


@st.composite
def for_loop(draw, name, variables, iterator, body, wrappers=WRAPPERS):
    """The iterator may have a name, which keeps it alive after a `break`, and may be within a wrapper."""
    iterator = draw(st.sampled_from(wrappers)).format(iterator)
    if "," in variables:
        counted = ["enumerate({})", "enumerate({})", "enumerate({}, done)", "Bar(enumerate({}))"]
        variables, form = draw(
            st.sampled_from(
                [*((variables, counter) for counter in counted), ("item, index", "zip({}, itertools.count())")]
            )
        )
        iterator = form.format(iterator)
    if draw(st.sampled_from([False, False, True])):
        return [f"{name} = {iterator}", *block(f"for {variables} in {name}:", body)]
    return block(f"for {variables} in {iterator}:", body)


@st.composite
def inner_fit(draw):
    """As for a fold. Its result goes into the outer state."""
    body = ["note(own, item)", "moment()", *draw(st.sampled_from([[], ["inner.save()"], ["if int(own) % 2: break"]]))]
    steps = block(f"for item in inner.steps({draw(st.integers(1, 3))}):", body)
    return ["own = trace.clone()", *block("with me.resumable(own=own) as inner:", steps), "note(trace, own)"]


@st.composite
def step_loop(draw, wrappers=WRAPPERS_OF_STEPS, may_leave=True):
    """It stands in the block, in a helper that has a meter of its own, or in a comprehension."""
    count, place = draw(st.integers(1, 4)), draw(st.sampled_from(["block", "block", "helper", "comprehension"]))
    sources = [f"loop.steps({count})", f"loop.batches(range({2 * count - 1}), 2)", "loop.batches(loader)"]
    iterator = draw(st.sampled_from([*sources, f"loop.batches([torch.tensor(done % 1), torch.tensor({count})])"]))
    ways_out = (
        ["break", "continue", *(["return mine.total"] if place == "helper" else [])] if may_leave else ["continue"]
    )
    leave = st.builds(lambda when, how: block(f"if {when}:", [how]), IN_A_STEP, st.sampled_from(ways_out))
    trains = with_moments(draw(st.lists(updates(), max_size=1)))  # Without it, this is a validation.
    rest = draw(statements(st.one_of(CHANGES, SAVE, leave, leave, CHANGES, inner_fit()), least=0, most=3))
    body = ["done += 1", "note(trace, item)", "moment()", *trains, *rest]
    if place == "block":
        return ["hidden = []", *draw(for_loop("steps", "index, item", iterator, body, wrappers))]
    if place == "comprehension":
        step = block(
            "def step(item):", ["nonlocal done", "done += 1", "note(trace, item)", "moment()", "return int(trace)"]
        )
        return [*step, f"history['all'].append(sum([step(item) for item in {iterator}]))"]
    loop = draw(for_loop("steps", "index, item", "batches", ["mine.add(item)", *body], wrappers))
    helper = block(
        "def one_pass(batches):", [f"nonlocal {SHARED}", "mine, hidden = Meter(), []"], loop, ["return mine.total"]
    )
    call = draw(st.sampled_from(["history['pass'].append({})", "total += {}", "note(trace, {})"]))
    return [*helper, call.format(f"one_pass({iterator})")]


@st.composite
def epoch_loop(draw):
    """The epochs are the loop's, or the code's own."""
    steps, count = step_loop(WRAPPERS_IN_AN_EPOCH), draw(st.integers(1, 3))
    sometimes = st.builds(lambda rest, loop: block(f"if epoch % 2 == {rest}:", loop), st.integers(0, 1), steps)
    body = draw(statements(st.one_of(steps, steps, sometimes, CHANGES, CHANGES, SAVE, inner_fit()), most=4))
    early_stop = draw(st.sampled_from([[], ["if epoch == 1: break"], ["if int(trace) % 2: break"]]))
    return draw(for_loop("epochs", "epoch", f"loop.epochs({count})", [*body, *early_stop]))


@st.composite
def plain_loop(draw):
    heads = ["for _ in range(3):", "for epoch in [2, 1]:", "for epoch, _ in enumerate({'a': 1, 'b': 2}):"]
    head = draw(st.sampled_from([*heads, "while done < limit:", "while (\n    loop.step < limit\n):", "while True:"]))
    around = statements(CHANGES, least=0, most=2)
    body = [
        *draw(around),
        *draw(step_loop()),
        *draw(around),
        *(["if done >= limit:", "    break"] if "True" in head else []),
    ]
    *first_lines, last_line = head.split("\n")
    return [f"limit = {draw(st.integers(2, 7))}", *first_lines, *block(last_line, body)]


@st.composite
def fit(draw):
    loops = st.one_of(step_loop(), epoch_loop(), epoch_loop(), plain_loop())
    around = statements(st.one_of(CHANGES, SAVE), least=0, most=1)
    body = draw(around) + with_moments([draw(loops)]) + draw(statements(st.one_of(loops, CHANGES, SAVE), 0, 2))
    if draw(st.integers(0, 19)) == 7:
        index = draw(st.sampled_from([index for index, line in enumerate(body) if line.endswith("moment()")]))
        body[index] += f"; {HALF_READ}"
    head = "with me.resumable(w=w, trace=trace, optimizer=optimizer) as loop:"
    return [*block(head, body), f"results.append({OUTCOME})", "moment()"]


@st.composite
def programs(draw):
    body = [line for block in [draw(fit()) for _ in range(draw(st.sampled_from([1, 1, 1, 2])))] for line in block]
    return PRELUDE + textwrap.indent("\n".join([*body, "return results, torch.rand(1).item()"]), "    ") + "\n"


@st.composite
def nightly_programs(draw):
    """Its last loop makes as many rounds as `rounds` says, and a later call asks for more.

    The lines that such a call runs again see the restored state, and what they set may be a new setting. So those above
    an iterator keep nothing that they read of the state. Those that end a plain round depend on it in no condition.
    """
    head = draw(st.sampled_from(["loop.epochs(rounds)", "bar(loop.epochs(rounds))", "range(rounds)", "while"]))
    around = statements(st.one_of(CHANGES, CHANGES, SAVE, inner_fit()), least=0, most=2)
    steps = step_loop(WRAPPERS_IN_AN_EPOCH) if "epochs" in head else step_loop(may_leave=False)
    above = around.filter(lambda lines: "int(trace)" not in "".join(lines))
    below = around if "epochs" in head else around.filter(lambda lines: not re.search("% [2457]", "".join(lines)))
    body = [*draw(above), *draw(steps), *draw(below)]
    if head == "while":
        last = ["epoch = 0", *block("while epoch < rounds:", body, ["epoch += 1"])]
    else:
        last = block(f"for epoch in {head}:", body)
    first = draw(statements(st.one_of(OF_THE_STATE, step_loop()), least=0, most=1))
    fit = block("with me.resumable(w=w, trace=trace, optimizer=optimizer) as loop:", first, last)
    return PRELUDE + textwrap.indent("\n".join([*fit, f"return {OUTCOME}, torch.rand(1).item()"]), "    ") + "\n"


class Moments(threading.local):
    """Counts an attempt's moments. Like a tracker, it belongs to its process, so no resume restores the count."""

    def __init__(self, strike):
        self.count, self._strike = 0, strike

    def __call__(self):
        self.count += 1
        self._strike(self.count - 1)


class Killed(BaseException):
    pass


def _striking(kind, moment, with_snapshots):
    """A save at the boundary after each of the last few moments stands for the timed snapshots."""

    def strike(me, now):
        if with_snapshots and moment - 4 <= now <= moment:
            ask(me, "save")
        if now == moment and kind == "kill":
            raise Killed
        if now == moment:
            ask(me, {"preemption": "interrupt", "stop": "finish"}[kind])

    return strike


class Program:
    def __init__(self, source):
        self.source, file = source, "<a generated program>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        self._code = compile(source, file, "exec")
        with self._storage() as folder:
            self.undisturbed, self.moments = self._attempt(next_attempt(folder))

    @property
    def clears_in_two_ways(self):
        """Only then can gradients that one step has used reach another."""
        return 0 < self.source.count(LEAVES_GRADIENTS) < self.source.count("optimizer.step()")

    def disturbed(self, kind, moment, *, with_snapshots):
        strike = _striking(kind, moment, with_snapshots)
        with self._storage() as folder:
            with contextlib.suppress(Killed, SystemExit):
                result, _ = self._attempt(next_attempt(folder), strike)
                if kind == "stop" and result == self.undisturbed:  # The stop came too late to change anything.
                    return result
            return self._attempt(next_attempt(folder, call="later" if kind == "stop" else "a"))[0]

    def over_nights(self, kind=None, moment=0, *, with_snapshots=False):
        """Each call under the key asks for one more round. The second may be disturbed, and is then tried again."""
        with self._storage() as folder:

            def call(rounds, *strike):
                me = next_attempt(f"{folder}/keys/nightly", call=str(rounds), arguments={"rounds": rounds})
                return self._attempt(me, *strike, rounds=rounds)[0]

            call(1)
            with contextlib.suppress(Killed, SystemExit):
                call(2, _striking(kind, moment if kind else -1, with_snapshots))
            if kind in ("kill", "preemption"):
                call(2)
            return call(ROUNDS)

    def _attempt(self, me, strike=lambda me, now: None, rounds=ROUNDS):
        """Each attempt has a module of its own, as a new process would."""
        module = sys.modules["generated"] = types.ModuleType("generated")
        module.moment = moments = Moments(lambda now: strike(me, now))
        module.rounds = rounds
        exec(self._code, vars(module))
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "The resume lacks the gradients")
            return module.program(me), moments.count

    def _storage(self):
        return tempfile.TemporaryDirectory(dir="/dev/shm", prefix="tests-programs-")
