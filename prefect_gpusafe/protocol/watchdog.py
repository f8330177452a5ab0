"""The texts with which NCCL's watchdog gives up. A node keeps the lines that have them, and blame reads those."""

import re

TIMED_OUT = re.compile(
    r"Watchdog caught collective|dump signal (due to a collective timeout|from another rank)"
    r"|\[TC\].* Operation timed out after|watchdog detected operation timeout|NCCL operation timed out"
)
GAVE_UP = re.compile(rf"{TIMED_OUT.pattern}|watchdog (thread terminated with|got stuck)|Aborting process on rank ")
