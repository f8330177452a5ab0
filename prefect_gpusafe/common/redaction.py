"""Finds secrets, and takes them out of text on its node, before the text is cut or sent anywhere."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from urllib.parse import quote, unquote

T = TypeVar("T")

METRIC_CHARACTERS = 300
SHARED_FILE = "secrets"  # in a node's private scratch folder
SHORTEST_SECRET = 8  # A shorter value is more likely a switch or an ordinary word.
SEARCHED_DEPTH, SEARCHED_ITEMS, SEARCHED_CHARACTERS = 6, 10_000, 10_000  # Beyond these, an argument holds data.
WELL_KNOWN_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "COMET_API_KEY",
    "GITHUB_TOKEN",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "PREFECT_API_KEY",
    "WANDB_API_KEY",
)
# Names that are sure to be a credential's. Those such as `label_key` and `pad_token` are not.
_CREDENTIAL = (
    r"[\w-]*(?:password|passwd|secret|(?:api|access|account|secret|private)[_-]?key|auth[_-]string"
    r"|(?:hf|hub|api|auth|access|session|security|sas|github)[_-]?token)"
)
_CREDENTIAL_NAME = re.compile(rf"-*(?:{_CREDENTIAL}|token)", re.I)
_IN_A_URL = re.compile(r"://[^/\s:@]*(:(?P<secret>[^\s/]+)@)")
_IN_A_SETTING = re.compile(
    rf"(?<![\w-])-*((?:{_CREDENTIAL}|pwd|token|sig|[\w-]*signature) ?= ?"
    r"(?P<quote>['\"{]?)(?P<secret>(?<=['\"{])[^'\"}]+|[^\s;&]+))",
    re.I,
)
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|APIKEY|CREDENTIALS?|AUTH_STRING)(_|$)", re.I)


def named_as_secrets(env: Mapping[str, str]) -> list[str]:
    """Returns the values that their names give away. Short ones are more likely switches than secrets."""
    return [value for name, value in env.items() if _SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET]


def inherited_secrets(env: Mapping[str, str]) -> list[str]:
    """Returns the credentials in a process's environment, most of which has nothing to do with the task."""
    return [*named_as_secrets({name: env[name] for name in WELL_KNOWN_CREDENTIALS if name in env}), *secrets_in(env)]


def secrets_in(value: Any) -> list[str]:
    """Returns the passwords within a call's arguments, or any other nest of settings."""
    found = []
    for name, text in itertools.islice(_texts(value, "", SEARCHED_DEPTH), SEARCHED_ITEMS):
        if _CREDENTIAL_NAME.fullmatch(name) and len(text) >= SHORTEST_SECRET:
            found.append(text)
        for match in (*_IN_A_URL.finditer(text), *(_IN_A_SETTING.finditer(text) if "=" in text else ())):
            secret = match["secret"]
            found += {secret, unquote(secret)} if len(secret) >= SHORTEST_SECRET else [match[1]]
    return found


def _texts(value: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yields each text with its name. Within a command line, that is the flag before it."""
    if isinstance(value, str):
        yield name, value[:SEARCHED_CHARACTERS]
    elif hasattr(type(value), "get_secret_value"):
        yield from _texts(value.get_secret_value(), "secret", depth)
    elif depth and isinstance(value, list | tuple):
        for before, item in itertools.pairwise([None, *value[:SEARCHED_ITEMS]]):
            yield from _texts(item, before if isinstance(before, str) and before[:1] == "-" else "", depth - 1)
    elif depth:
        is_record = dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields")
        if is_record or isinstance(value, argparse.Namespace | SimpleNamespace):
            value = getattr(value, "__dict__", {})
        for key, item in itertools.islice(value.items(), SEARCHED_ITEMS) if isinstance(value, dict) else ():
            yield from _texts(item, str(key), depth - 1)


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms: list[str] = []
        self._shared_bytes = 0
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        forms = set(self._forms)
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

    def within(self, value: Any) -> Any:
        """Returns plain data without secrets in its texts."""
        if type(value) is dict:
            return {self.within(key): self.within(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.within, value))
        return self(value, limit=sys.maxsize) if isinstance(value, str) and self.finds_a_secret(value) else value

    def add_shared(self, scratch: Path) -> None:
        """Learns the secrets that the node's ranks have revealed. They share each before they can print it."""
        with contextlib.suppress(FileNotFoundError):
            if (file := scratch / SHARED_FILE).stat().st_size > self._shared_bytes:
                *lines, _ = file.read_bytes()[self._shared_bytes :].split(b"\n")
                self._shared_bytes += sum(len(line) + 1 for line in lines)
                self.add(map(json.loads, lines))

    def finds_a_secret(self, text: str) -> bool:
        return any(form in text for form in self._forms)

    def metrics(self, metrics: Mapping[str, T], limit: int = METRIC_CHARACTERS) -> dict[str, T | str]:
        return {
            self(name, limit): self(value, limit) if isinstance(value, str) else value
            for name, value in metrics.items()
        }


def share_secret(value: Any, redact: Redactor, scratch: Path) -> None:
    """Has a rank and its node hide a block's secret, which may be a nest of settings, or the JSON of one."""
    texts = [value] if isinstance(value, str) and len(value) >= SHORTEST_SECRET // 2 else []
    with contextlib.suppress(TypeError, ValueError):
        value = json.loads(value)
    texts += [text for _, text in _texts(value, "", SEARCHED_DEPTH) if len(text) >= SHORTEST_SECRET]
    if new := [text for text in texts if redact(text) != "***"]:
        redact.add(new)
        with open(scratch / SHARED_FILE, "a") as file:
            file.write("".join(f"{json.dumps(text)}\n" for text in new))
