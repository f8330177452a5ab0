"""Markdown in which the user's text stays text."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from ...metrics import Value, format_value

LONG_LINE, WRAP_AT = 200, 70  # characters


def text(value: Value | None) -> str:
    """Anything that could be read as markup goes in a code span, which both of Prefect's UIs show as it is."""
    plain = re.sub(r"[\x00-\x1f]", lambda control: repr(control[0])[1:-1], format_value(value))
    if not re.search(r"[\\`*\[\]<>|&~@$]|(?<![^\W_])_|_(?![^\W_])|://|www\.", plain):
        return plain
    # A pipe ends a cell even there. Renderers disagree about a backslash before an escaped one, so keep them apart.
    plain = plain.replace("\\|", "\\\u200b|").replace("|", "\\|")
    return f"{_fence(plain, 1)} {plain} {_fence(plain, 1)}"


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def block(content: str) -> str:
    """The UIs do not wrap code, so a very long line is wrapped here."""
    lines = [textwrap.fill(line, WRAP_AT) if len(line) > LONG_LINE else line for line in content.split("\n")]
    return "\n".join([f"{_fence(content, 3)}text", *lines, _fence(content, 3)])


def table(header: Sequence[str], rows: Iterable[Sequence[Value | None]]) -> str:
    lines = [f"| {' | '.join(map(text, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|" + " :-- |" * len(header), *lines]) if lines else ""
