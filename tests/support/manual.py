"""Reads the examples out of the manual's pages."""

import re


def port(page):
    """The script of a page's diff, before and after."""
    lines = re.search(r"```diff\n(.*?)```", page.read_text(), re.S)[1].splitlines()
    return ["\n".join(line[1:] for line in lines if line[:1] != other) for other in "+-"]


def examples(page):
    ported = [port(page)[1]] if "```diff\n # " in page.read_text() else []
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S) + ported


def write_examples(page, project):
    """Each example names its file in its first line."""
    return [project(re.match(r"# (\S+\.py)\n", example)[1], example) for example in examples(page)]
