"""The fsspec options, credentials among them, with which this process opens the storages that blocks describe."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

VARIABLE = "PREFECT_GPUSAFE_STORAGE_OPTIONS"  # how they reach a node's processes
_PUBLIC = {"endpoint_url", "region_name", "profile", "project", "verify", "host", "username", "type"}


@dataclass
class Credentials:
    by_url: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def add(self, url: str, options: dict[str, Any]) -> None:
        self.update(Credentials({url: options}))

    def update(self, other: "Credentials") -> None:
        self.by_url = self.by_url | other.by_url  # a new dict, since other threads may be reading

    def options_for(self, url: str) -> dict[str, Any]:
        """Returns the options of the innermost storage that holds this URL."""
        known = self.by_url
        roots = [root for root in known if f"{url}/".startswith(f"{root}/")]
        return known[max(roots, key=len)] if roots else {}

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self.by_url)} if self.by_url else {}

    def secrets(self) -> list[str]:
        """Returns the texts to hide in what ranks say. Short ones are more likely switches than secrets."""
        return [*self.as_environment().values(), *(text for text in _texts(self.by_url) if len(text) >= 8)]


def _texts(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _texts(value)
        elif isinstance(value, str) and name not in _PUBLIC:
            yield value


KNOWN = Credentials(json.loads(os.environ.get(VARIABLE, "{}")))
