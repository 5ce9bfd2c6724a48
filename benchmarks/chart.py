"""Renders comparisons as an SVG bar chart. Each has its own scale, which starts at zero."""

from collections.abc import Iterable
from html import escape

from benchmarks.comparison import Comparison
from benchmarks.report import format_value
from benchmarks.subjects import SUBJECTS
from benchmarks.trials import Results

WIDTH, LABEL_WIDTH, MAX_BAR_WIDTH, BAR_HEIGHT, GAP = 720, 110, 520, 18, 12
STYLE = """<style>
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-weight: 600 }
.page { fill: #fff } .ours { fill: #2563eb } .peer { fill: #9aa4b2 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .ours { fill: #60a5fa } .peer { fill: #59636e }
}
</style>"""


def render_chart(comparisons: Iterable[Comparison], results: Results) -> str:
    groups: dict[str, dict[str, float]] = {}
    for comparison in comparisons:
        if comparison.reference_label is None:
            bars = groups.setdefault(f"{comparison.title} ({comparison.metric})", {})
            for trial in comparison.trial, comparison.reference:
                bars[SUBJECTS[trial.config.subject]] = (
                    results.get_median(trial, comparison.metric) or 0
                )
    parts, top = [], GAP
    for title, bars in groups.items():
        suffix = "" if "jobs/s" in title else ", lower is better"
        parts.append(f'<text class="title" x="{GAP}" y="{top + 13}">{escape(title)}{suffix}</text>')
        for name, value in bars.items():
            top += BAR_HEIGHT + 2
            length = MAX_BAR_WIDTH * value / max(bars.values())
            css_class = "ours" if name == "Sendoff" else "peer"
            parts += [
                f'<text x="{GAP}" y="{top + 13}">{name}</text>',
                f'<rect class="{css_class}" x="{LABEL_WIDTH}" y="{top}" '
                f'width="{length:.1f}" height="16"/>',
                f'<text x="{LABEL_WIDTH + length + 6:.1f}" y="{top + 13}">'
                f"{format_value(value)}</text>",
            ]
        top += BAR_HEIGHT + GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top}" width="{WIDTH}">'
    )
    background = '<rect class="page" width="100%" height="100%"/>'
    return "\n".join([opening, STYLE, background, *parts, "</svg>\n"])
