"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
USER_PAGES = sorted((ROOT / "docs").rglob("*.md"))
CONTRIBUTOR_PAGES = sorted((ROOT / "contributing").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *USER_PAGES, *CONTRIBUTOR_PAGES]

BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<skip_reason>[^\n]+) -->\n+)?"
    r"```(?P<language>\w*) ?(?P<label>[^\n]*)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    location: str
    language: str
    label: str
    code: str
    skip_reason: str | None


def get_page_name(page):
    return str(page.relative_to(ROOT))


def list_blocks(page):
    text = page.read_text()
    return [
        Block(f"{page.name}:{text.count('\n', 0, match.start('code'))}", **match.groupdict())
        for match in BLOCK.finditer(text)
    ]


def read_prose(page):
    return BLOCK.sub("", page.read_text())


def matches_output(expected, actual):
    """Compare outputs. `...` in `expected` matches any text, and repeated spaces count as one."""
    pattern = ".*".join(map(re.escape, _normalize_whitespace(expected).split("...")))
    return bool(re.fullmatch(pattern, _normalize_whitespace(actual), re.DOTALL))


def _normalize_whitespace(text):
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())
