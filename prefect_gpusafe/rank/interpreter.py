"""All that the loop reads or changes within the interpreter: bytecode, frames, and the fields of built-in iterators.

Python has no interface to a frame's value stack, which holds the iterator of each `for` and the left side of
`total += one_epoch()`. So this file reads CPython's memory. It finds the offsets by looking at a frame of its own, and
`require_support` tries reading and writing there before anything of the user's is touched.

A *slot* is one entry of a frame's value stack. An *offset* is that of an instruction.
"""

import bisect
import builtins
import contextlib
import ctypes
import dis
import functools
import gc
import inspect
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FrameType
from typing import Any

from ..errors import GPUSafeError

EMPTY: Any = object()  # It stands for a variable that is not bound, and for a slot without an object.

_WORD = ctypes.sizeof(ctypes.c_void_p)
_BORROWED, _TAGS = 1, 3  # From Python 3.14 on, a slot's low bits mark a reference that it does not own, or a number.
_RETURNS = {"RETURN_VALUE", "RETURN_CONST"}
_NO_NEXT = {*_RETURNS, "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_NO_EFFECT = {"POP_TOP", "POP_ITER", "END_FOR", "NOP", "NOT_TAKEN", "EXTENDED_ARG"}
_ASSIGNING = ("STORE_", "UNPACK_", "EXTENDED_ARG", "NOT_TAKEN")
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_COLLECTORS = frozenset(id(builtin) for builtin in vars(builtins).values() if callable(builtin) and builtin is not next)


class Flow:
    """The control flow of one code object. Get it from `flow_of`."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self._instructions: dict[int, dis.Instruction] = {instruction.offset: instruction for instruction in bytecode}
        self._offsets = list(self._instructions)
        self._next = dict(itertools.pairwise(self._offsets))
        self._handlers = {
            offset: entry
            for entry in bytecode.exception_entries
            for offset in self._offsets[bisect.bisect_left(self._offsets, entry.start) :]
            if offset < entry.end
        }
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.fast_names = (*code.co_varnames, *cells, *code.co_freevars)  # in the order of the frame's memory
        self._code, self._depths = code, self._stack_depths()
        self._cache: dict[tuple[str, int], Any] = {}

    def offset_at(self, lasti: int) -> int:
        """Returns the instruction that a frame's `f_lasti` stands for, whichever way the interpreter has tuned it."""
        offset = self._offsets[max(0, bisect.bisect_right(self._offsets, lasti) - 1)]
        while self.operation(offset) in ("PRECALL", "EXTENDED_ARG"):
            offset = self._next[offset]
        return offset

    def operation(self, offset: int) -> str:
        return self._instructions[offset].opname

    def is_call(self, offset: int) -> bool:
        return self.operation(offset) in _CALLS

    def count(self, operation: str) -> int:
        return sum(instruction.opname == operation for instruction in self._instructions.values())

    def slots(self, offset: int) -> int:
        """Returns the number of slots that stay as they are while this instruction runs."""
        instruction, depth = self._instructions[offset], self._depths[offset]
        if instruction.opname == "FOR_ITER":
            return depth
        if instruction.opname in ("SEND", "YIELD_VALUE", "RESUME", "POP_TOP", "POP_ITER"):
            return max(0, depth - 1)
        return max(0, min(depth, depth + dis.stack_effect(instruction.opcode, instruction.arg, jump=False)) - 1)

    def slots_outside_with(self, offset: int) -> int:
        """Returns the number of slots that the code around a `with` holds, while that is being entered."""
        before = self._offsets[self._offsets.index(offset) - 1]
        return self.slots(offset) - 2 * (self.operation(before) == "LOAD_SPECIAL")

    def live(self, offset: int) -> frozenset[str]:
        """Returns the names that may be read before they are next set, on any path from here.

        A closure that was made earlier may read its variables at any time.
        """
        if ("live", offset) not in self._cache:
            remade = {name for at in self._reachable(offset) for name in self._reads(at) if self._captures(at)}
            shared = {*self._code.co_freevars, *(set(self._code.co_cellvars) - remade)}
            self._cache["live", offset] = self._read_before_set(offset, self._successors_or_handler) | shared
        return self._cache["live", offset]  # type: ignore[no-any-return]

    def live_after_loop(self, offset: int) -> frozenset[str]:
        return self.live(self._successors(offset)[-1] if self.operation(offset) == "FOR_ITER" else offset)

    def needed(self, offset: int, *, has_ended: bool) -> frozenset[str]:
        """Returns the names that are live even if nothing raises, and each `for` gives an item, unless it has ended."""

        def successors(at: int) -> list[int]:
            targets = self._successors(at)
            if self.operation(at) == "GET_ITER" and self.operation(loop := self.offset_at(targets[0])) == "FOR_ITER":
                return [self._next[loop]]
            return targets

        start = self._successors(offset)[has_ended] if self.operation(offset) == "FOR_ITER" else offset
        if ("needed", start) not in self._cache:
            self._cache["needed", start] = self._read_before_set(start, successors)
        return self._cache["needed", start]  # type: ignore[no-any-return]

    def names_ahead(self, offset: int) -> tuple[set[str], set[str], list[CodeType]]:
        """Returns the globals and the attributes that the code may use from here on, and the functions it may make."""
        ahead = [self._instructions[at] for at in self._reachable(offset)]
        return (
            {instruction.argval for instruction in ahead if instruction.opname.endswith("_GLOBAL")},
            {
                instruction.argval
                for instruction in ahead
                if instruction.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM"))
            },
            [instruction.argval for instruction in ahead if isinstance(instruction.argval, CodeType)],
        )

    def loop_around(self, offset: int, after: int = -1) -> frozenset[int]:
        """Returns the instructions of the outermost loop that this one lies in, among those that follow `after`.

        The `for` or the `yield from` that an instruction is the head of does not count.
        """
        if (key := (f"loop after {after}", offset)) not in self._cache:
            is_head = self.operation(offset) in ("FOR_ITER", "SEND")
            start = self._instructions[offset].argval if is_head else self._next.get(offset, offset)
            ahead = self._reachable(start, without=after)
            before: dict[int, list[int]] = {at: [] for at in ahead}
            for at in ahead:
                for target in self._successors_or_handler(at):
                    before.get(target, []).append(at)
            self._cache[key] = _closure(offset, before.__getitem__) if offset in ahead else frozenset()
        return self._cache[key]  # type: ignore[no-any-return]

    def set_in_loop(self, offset: int, after: int) -> set[str]:
        """Returns the variables that the loop around an instruction may set, also through a closure."""
        accesses = (access for at in self.loop_around(offset, after) for access in self._accesses(at))
        return {name for sets, name in accesses if sets} | {*self._code.co_cellvars, *self._code.co_freevars}

    def targets_around(self, offset: int) -> list[str]:
        """Returns the variables that the `for`s around an instruction set to their items."""
        names = []
        for head in (instruction for instruction in self._instructions.values() if instruction.opname == "FOR_ITER"):
            at = self._next[head.offset]
            while head.offset < offset < head.argval and self.operation(at).startswith(_ASSIGNING):
                names += [name for sets, name in self._accesses(at) if sets]
                at = self._next[at]
        return names

    def may_repeat(self, offset: int, after: int = -1) -> bool:
        """Returns whether this piece of the source lies in a loop. The compiler copies the condition of a `while`."""
        if (key := (f"repeats after {after}", offset)) not in self._cache:
            place = self._instructions[offset].positions
            copies = [
                instruction.offset for instruction in self._instructions.values() if instruction.positions == place
            ]
            self._cache[key] = any(self.loop_around(at, after) for at in copies if at in self._depths)
        return self._cache[key]  # type: ignore[no-any-return]

    def loops_around(self, offset: int, after: int) -> list[frozenset[int]]:
        """Returns the instructions of each loop around an instruction, from the outermost inwards."""
        loop = self.loop_around(offset, after)
        return [loop, *self.loops_around(offset, min(loop))] if loop and min(loop) > after else []

    def exits_around(self, offset: int, after: int) -> list[dict[int, Any]]:
        return [self._exits(loop, offset) for loop in self.loops_around(offset, after)]

    def _exits(self, loop: frozenset[int], offset: int) -> dict[int, Any]:
        """Returns the branches that end a loop, each with the value on the stack that makes it do so.

        They are those above the instruction. A `while True` may have none there, and then its last `break` counts.
        """
        found: dict[int, Any] = {}
        for instruction in (self._instructions[at] for at in sorted(loop, key=self.line)):
            leaving = [target for target in self._successors(instruction.offset) if target not in loop]
            if not (leaving and any(self.operation(at) in _RETURNS for at in _closure(leaving[0], self._successors))):
                continue
            jumps = leaving[0] == instruction.argval
            if instruction.opname == "FOR_ITER" and instruction.offset == self.offset_at(min(loop)):
                return {instruction.offset: iter(())}
            if instruction.opname.startswith("POP_JUMP") and instruction.opname.endswith("NONE"):
                found[instruction.offset] = None if jumps != instruction.opname.endswith("NOT_NONE") else False
            elif instruction.opname.startswith("POP_JUMP"):
                found[instruction.offset] = jumps == instruction.opname.endswith("TRUE")
        above = {at: value for at, value in found.items() if self.line(at) < self.line(offset)}
        return above or dict(list(found.items())[-1:])

    def depth(self, offset: int) -> int:
        return self._depths[offset]

    def goes_on_alike(self, head: int, left_at: int) -> bool:
        """Returns whether a `for` that is left at this instruction goes on as it does once its iterator has ended.

        That holds for a `break`, unless the loop has an `else`. The compiler may have copied what follows.
        """

        def ahead(offset: int) -> Iterator[int]:
            for _ in self._offsets:
                operation, successors = self.operation(offset), self._successors(offset)
                if operation not in _NO_EFFECT and not operation.startswith("JUMP"):
                    yield offset
                    if len(successors) != 1:
                        return
                offset = successors[0]

        for first, second in itertools.zip_longest(ahead(self._instructions[head].argval), ahead(left_at)):
            if first == second or None in (first, second):
                return first == second
            if len({(self.operation(at), self._instructions[at].argrepr) for at in (first, second)}) > 1:
                return False
        return True

    def follows_the_end_of(self, head: int, offset: int) -> bool:
        """Returns whether the code can come to an instruction once a `for`'s iterator has ended."""
        return offset in self._reachable(self._instructions[head].argval, without=head)

    def loop_ends_block(self, offset: int, entry: int) -> bool:
        """Returns whether an instruction lies in a loop that is the last statement of the `with` block at `entry`."""
        lines = {self.line(at) for at in self.loop_around(offset, entry)}
        ahead = _closure(offset, lambda at: [] if self.line(at) == self.line(entry) else self._successors(at))
        return bool(lines) and max(map(self.line, ahead)) <= max(lines)

    def may_yield_after(self, offset: int) -> bool:
        """Returns whether a generator may go on to a `yield` once the iterator that it waits for here has ended."""
        start = self._successors(offset)[-1]
        return any(self.operation(at) == "YIELD_VALUE" for at in self._reachable(start))

    def line(self, offset: int) -> int:
        positions = self._instructions[offset].positions
        return (positions and positions.lineno) or 0

    def _successors(self, offset: int) -> list[int]:
        instruction = self._instructions[offset]
        following = [] if instruction.opname in _NO_NEXT or offset not in self._next else [self._next[offset]]
        return [*following, instruction.argval] if instruction.opcode in dis.hasjrel else following

    def _successors_or_handler(self, offset: int) -> list[int]:
        handler = self._handlers.get(offset)
        return [*self._successors(offset), *([handler.target] if handler else [])]

    def _reachable(self, start: int, without: int = -1) -> frozenset[int]:
        return _closure(
            start, lambda at: [successor for successor in self._successors_or_handler(at) if successor != without]
        )

    def _accesses(self, offset: int) -> Iterator[tuple[bool, str]]:
        """Yields whether the instruction sets a variable, and its name. One instruction may do two things."""
        instruction = self._instructions[offset]
        is_variable = any(kind in instruction.opname for kind in ("_FAST", "_DEREF", "_CLOSURE", "CLASSDEREF"))
        if is_variable or instruction.opname in ("LOAD_NAME", "STORE_NAME", "DELETE_NAME"):
            verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            if instruction.opname != "LOAD_FAST_AND_CLEAR":  # A comprehension only puts the variable aside.
                yield from ((verb == "STORE", name) for verb, name in zip(verbs, names, strict=True))

    def _reads(self, offset: int) -> list[str]:
        return [name for sets, name in self._accesses(offset) if not sets]

    def _captures(self, offset: int) -> bool:
        """Returns whether a read is that of the cell itself, for a closure."""
        return "DEREF" not in self.operation(offset)

    def _read_before_set(self, start: int, successors: Callable[[int], list[int]]) -> frozenset[str]:
        set_before: dict[int, frozenset[str]] = {start: frozenset()}  # on every path to each instruction
        read, work = set(), [start]
        while work:
            names = set_before[offset := work.pop()]
            for sets, name in self._accesses(offset):
                if sets:
                    names |= {name}
                elif name not in names:
                    read.add(name)
            for target in successors(offset):
                if target not in set_before or not set_before[target] <= names:
                    set_before[target] = set_before.get(target, names) & names
                    work.append(target)
        return frozenset(read)

    def _stack_depths(self) -> dict[int, int]:
        depths, work = {}, [(0, 0)]
        while work:
            offset, depth = work.pop()
            if offset in depths:
                continue
            depths[offset], instruction = depth, self._instructions[offset]
            if handler := self._handlers.get(offset):
                work.append((handler.target, handler.depth + 1 + handler.lasti))
            if instruction.opcode in dis.hasjrel:
                work.append(
                    (instruction.argval, depth + dis.stack_effect(instruction.opcode, instruction.arg, jump=True))
                )
            if instruction.opname not in _NO_NEXT and offset in self._next:
                effect = (
                    1
                    if instruction.opname == "RETURN_GENERATOR"
                    else dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
                )
                work.append((self._next[offset], depth + effect))
        return depths


def _closure(start: int, successors: Callable[[int], Iterable[int]]) -> frozenset[int]:
    found, work = {start}, [start]
    while work:
        new = set(successors(work.pop())) - found
        found |= new
        work += new
    return frozenset(found)


_flows: dict[int, Flow] = {}  # by the code's identity, since equal code may come from different lines


def flow_of(code: CodeType) -> Flow:
    return _flows.get(id(code)) or _flows.setdefault(id(code), Flow(code))


def offset_of(frame: FrameType) -> int:
    return flow_of(frame.f_code).offset_at(frame.f_lasti)


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


# Frames


def read_variable(frame: FrameType, name: str) -> Any:
    """Reads one variable of a frame.

    Unlike `f_locals` before Python 3.13, this keeps no other variable alive, and leaves `locals()` alone.
    """
    code, names = frame.f_code, flow_of(frame.f_code).fast_names
    value = _object_in(_word(frame, names.index(name))) if name in names else EMPTY
    if type(value) is CellType and name in code.co_cellvars + code.co_freevars:
        return read_cell(value)
    return frame.f_globals.get(name, EMPTY) if value is EMPTY and not code.co_flags & inspect.CO_OPTIMIZED else value


def write_variable(frame: FrameType, name: str, value: Any) -> None:
    code, names = frame.f_code, flow_of(frame.f_code).fast_names
    held = _object_in(_word(frame, names.index(name))) if name in names else EMPTY
    if type(held) is CellType and name in code.co_cellvars + code.co_freevars:
        held.cell_contents = value
    elif held is EMPTY and not code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_globals[name] = value
    elif sys.version_info >= (3, 13) and code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals[name] = value  # It keeps the old value for a slot that has borrowed it.
    else:
        _replace(_word(frame, names.index(name)), value)


def cells_of(frame: FrameType) -> dict[str, CellType]:
    code, names = frame.f_code, flow_of(frame.f_code).fast_names
    held = {name: _object_in(_word(frame, names.index(name))) for name in code.co_cellvars + code.co_freevars}
    return {name: value for name, value in held.items() if type(value) is CellType}


def read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


def read_slot(frame: FrameType, index: int) -> Any:
    """Reads a frame's value stack.

    The index must be below `Flow.slots`, since higher slots may point to freed memory.
    """
    return _object_in(_word(frame, len(flow_of(frame.f_code).fast_names) + index))


def write_slot(frame: FrameType, index: int, value: Any) -> None:
    _replace(_word(frame, len(flow_of(frame.f_code).fast_names) + index), value)


def is_being_read(frame: FrameType, index: int) -> bool:
    """Returns whether a slot holds the iterator that the frame is waiting for. That one must not be replaced."""
    flow, offset = flow_of(frame.f_code), offset_of(frame)
    return flow.operation(offset) in ("FOR_ITER", "SEND") and index == flow.slots(offset) - 1


def iterator_of_for(frame: FrameType) -> Any:
    """Returns the iterator whose next item a frame's `for` is waiting for, or EMPTY."""
    flow, offset = flow_of(frame.f_code), offset_of(frame)
    return read_slot(frame, flow.slots(offset) - 1) if flow.operation(offset) == "FOR_ITER" else EMPTY


def waits_in_plain_sight(frame: FrameType, *, for_an_item: bool) -> bool:
    """Returns whether all that a waiting frame has gathered is in its variables and slots.

    That is not so while it waits for `sum` or `list`, which ask for items by themselves.
    """
    flow, offset = flow_of(frame.f_code), offset_of(frame)
    if not flow.is_call(offset):
        return flow.operation(offset) in ("FOR_ITER", "SEND")
    first = len(flow.fast_names) + flow.slots(offset)
    called = {
        _word(frame, first + index).value & ~_TAGS for index in range(2)
    }  # They are compared, and never followed.
    return id(next) in called if for_an_item else called.isdisjoint(_COLLECTORS)


def force_branches(frame: FrameType, values: dict[int, Any]) -> Callable[[], None]:
    """Gives a frame's conditional jumps these values to test, from now on. Returns what ends that."""
    flow = flow_of(frame.f_code)

    def force(traced: FrameType, offset: int) -> None:
        if offset in values:
            write_slot(traced, flow.depth(offset) - 1, values[offset])

    return _trace(frame, force)


def call_after_for(frame: FrameType, callback: Callable[[], None]) -> Callable[[], None]:
    """Calls back once the frame has left the `for` whose next item it is waiting for. Returns what cancels that.

    The slots below that of the `for` are then as they were. So there is no call after a `return` or an exception.
    """
    flow, head = flow_of(frame.f_code), offset_of(frame)

    def check(_: FrameType, offset: int) -> None:
        operation = flow.operation(offset)
        if operation in _RETURNS or (flow.depth(offset) < flow.depth(head) and not operation.startswith("JUMP")):
            cancel()
            is_below = flow.depth(offset) == flow.depth(head) - 1 and operation != "PUSH_EXC_INFO"
            if is_below and flow.follows_the_end_of(head, offset):
                callback()

    cancel = _trace(frame, check)
    return cancel


def call_after_each_pass(frame: FrameType, after: int, callback: Callable[[bool], None]) -> Callable[[], None]:
    """Calls back whenever a pass ends of a loop that the frame is now within. Returns what ends that.

    Only the loops that follow the instruction `after` count. The callback is told whether it is the outermost.
    """
    flow, previous = flow_of(frame.f_code), offset_of(frame)
    if not (loops := flow.loops_around(previous, after)):
        return lambda: None
    outermost, heads = loops[0], {flow.offset_at(min(loop)) for loop in loops}

    def check(_: FrameType, offset: int) -> None:
        nonlocal previous
        before, previous = previous, offset
        if before in outermost and ((offset in heads and offset < before) or offset not in outermost):
            callback(offset == min(heads) or offset not in outermost)

    return _trace(frame, check)


def _trace(frame: FrameType, before_instruction: Callable[[FrameType, int], None]) -> Callable[[], None]:
    """Traces a frame as a debugger does, and sets a debugger's or a coverage tool's own tracing aside meanwhile."""
    flow, undo = flow_of(frame.f_code), contextlib.ExitStack()

    def on_event(traced: FrameType, event: str, _: Any) -> None:
        if event == "opcode":
            before_instruction(traced, flow.offset_at(traced.f_lasti))

    undo.callback(sys.settrace, sys.gettrace())
    undo.callback(setattr, frame, "f_trace", frame.f_trace)
    undo.callback(setattr, frame, "f_trace_opcodes", frame.f_trace_opcodes)
    frame.f_trace, frame.f_trace_opcodes = on_event, True
    sys.settrace(_ignore_call)
    return undo.close


def _ignore_call(*_: Any) -> None:
    """Is the thread's tracer. It does nothing, but without one a frame's own tracer is never called."""


def _word(frame: FrameType, index: int) -> ctypes.c_size_t:
    to_data, to_first_variable = _frame_layout()
    data = ctypes.c_size_t.from_address(id(frame) + to_data).value
    return ctypes.c_size_t.from_address(data + to_first_variable + index * _WORD)


def _object_in(word: ctypes.c_size_t) -> Any:
    address = word.value & ~_TAGS
    return ctypes.cast(address, ctypes.py_object).value if address and word.value & _TAGS != _TAGS else EMPTY


def _replace(word: ctypes.c_size_t, value: Any) -> None:
    old = EMPTY if word.value & _BORROWED else _object_in(word)
    if sys.version_info >= (3, 14) and sys._is_immortal(value):
        word.value = id(value) | _BORROWED
    else:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        word.value = id(value)
    if old is not EMPTY:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


@functools.cache
def _frame_layout() -> tuple[int, int]:
    """Returns where a frame object points to its data, and where in that data the variables begin."""
    first, frame = object(), sys._getframe()
    to_data = object.__basicsize__ + _WORD  # It follows `f_back`.
    data = ctypes.c_size_t.from_address(id(frame) + to_data).value
    words = (ctypes.c_size_t * 16).from_address(data)
    del frame
    return to_data, [word & ~_TAGS for word in words].index(id(first)) * _WORD


# Built-in iterators


def fields_of(iterator: Any) -> bytes:
    """Returns the memory of an iterator that is written in C. It changes when the iterator moves on."""
    return ctypes.string_at(id(iterator) + object.__basicsize__, type(iterator).__basicsize__ - object.__basicsize__)


def swap_fields(first: Any, second: Any) -> None:
    """Makes each of two built-in iterators of one type what the other was. Neither may be waiting for an item."""
    for iterator, fields in ((first, fields_of(second)), (second, fields_of(first))):
        ctypes.memmove(id(iterator) + object.__basicsize__, fields, len(fields))


def set_count(counter: "enumerate[Any]", count: int) -> None:
    """Sets the count of an `enumerate`, which is its first field. This is safe while it waits for an item."""
    ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__).value = count


@functools.cache
def require_support() -> None:
    """Raises unless this Python behaves as this file expects."""
    is_known = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    try:
        problem = None if is_known and _try_everything() else "it keeps its frames otherwise than expected"
    except (ValueError, KeyError, TypeError) as error:
        problem = f"its bytecode is not understood ({error!r})"
    if problem:
        raise GPUSafeError(
            f"resumable() cannot keep variables on Python {sys.version.split()[0]}: {problem}. Use CPython 3.11 to "
            "3.14 with the GIL, or upgrade prefect-gpusafe."
        )


def _try_everything() -> bool:
    def items(frame: FrameType) -> Iterator[int]:
        flow, offset = flow_of(frame.f_code), offset_of(frame)
        addresses = [_word(frame, len(flow.fast_names) + index).value & ~_TAGS for index in range(flow.slots(offset))]
        if addresses == [id(counter)] and flow.live(offset) >= {"total"} and read_variable(frame, "total") == 0:
            write_variable(frame, "total", 1000)
            set_count(read_slot(frame, 0), 200)
            swap_fields(numbers, iter(range(30, 31)))
            yield next(numbers)

    total, numbers, counter = 0, iter(range(3)), enumerate(items(sys._getframe()))
    for count, item in counter:
        total += count + item
    return total == 1230


def has_instances(cls: type) -> bool:
    """Searches the whole heap. `isinstance` would wake lazy modules and proxies, by asking them for their class."""
    return any(issubclass(type(value), cls) for value in gc.get_objects())
