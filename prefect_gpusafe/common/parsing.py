"""Parses Python source in a process whose other threads may do the same."""

import ast
import gc
import threading

_LOCK = threading.RLock()


def parse_python(source: str | bytes) -> ast.Module:
    """Pauses the garbage collector, whose finalizers would let other threads run in the middle of the parse.

    In Python 3.11 all parses share one count of their depth, and one that is overtaken ends with a SystemError.
    """
    with _LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source)
        finally:
            if was_enabled:
                gc.enable()
