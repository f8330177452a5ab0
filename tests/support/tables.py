"""Reads the tables of artifacts."""

import re


def unquoted(cell):
    return re.sub(r"^(`+) (.*) \1$", r"\2", cell).replace("\\|", "|")


def rows(markdown):
    """The first table of an artifact."""
    lines = [line for line in markdown.partition("####")[0].splitlines() if line.startswith("| ")]
    header, _, *body = [[unquoted(cell) for cell in line[2:-2].split(" | ")] for line in lines]
    return [dict(zip(header, row, strict=True)) for row in body]
