"""Writes results into the generated sections of the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs/performance.md", ROOT / "docs/sizing.md", ROOT / "contributing/benchmarks.md"]
CHART = ROOT / "docs/images/speed.svg"


def write_section(name: str, text: str) -> None:
    """Replace the text between `<!-- name -->` and the next `<!-- end -->` in one of `PAGES`."""
    pattern = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in PAGES:
        content, match_count = pattern.subn(lambda _: f"{text}\n", page.read_text(), count=1)
        if match_count:
            page.write_text(content)
            return
    raise LookupError(f"none of {[page.name for page in PAGES]} has a section <!-- {name} -->")
