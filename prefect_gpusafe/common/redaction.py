"""Takes secrets out of text on its node, before the text is cut or sent anywhere."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar
from urllib.parse import quote

T = TypeVar("T")

METRIC_CHARACTERS = 300
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|APIKEY|CREDENTIALS?|AUTH_STRING)(_|$)", re.I)


def named_as_secrets(env: Mapping[str, str]) -> list[str]:
    """Returns the values that their names give away. Short ones are more likely switches than secrets."""
    return [value for name, value in env.items() if _SECRET_NAME.search(name) and len(value) >= 8]


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = set()
        for secret in secrets:
            forms |= {secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="")}
            # Output is handled a line at a time, so each line of a key file must match by itself.
            forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) > 3}
        self._forms = sorted(filter(None, forms), key=len, reverse=True)
        self.longest = max((len(form.encode(errors="replace")) for form in self._forms), default=0)

    def __call__(self, text: str, limit: int = 20_000) -> str:
        """Returns the text without secrets or lone surrogates, and with its middle cut out if it is over the limit."""
        for form in self._forms:
            text = text.replace(form, "***")
        if len(text) > limit:
            half = limit // 2
            text = f"{text[:half]} [{len(text) - 2 * half:,} characters dropped] {text[-half:]}"
        return text.encode(errors="backslashreplace").decode()

    def finds_a_secret(self, text: str) -> bool:
        return any(form in text for form in self._forms)

    def metrics(self, metrics: Mapping[str, T], limit: int = METRIC_CHARACTERS) -> dict[str, T | str]:
        return {
            self(name, limit): self(value, limit) if isinstance(value, str) else value
            for name, value in metrics.items()
        }
