"""Text as people type it, and as a terminal may show it."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def as_typed(text: str) -> str:
    """Returns the text without the spaces around it, and without the quotes that an env file leaves on it."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def printable(text: str) -> str:
    """Spells out each control character but the tab and the new line, so that no terminal obeys it."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
