"""Fills each `<!-- generated: SUITE -->` block of docs/benchmarks.md from the data file."""

import re

from benchmarks import coverage_report, sections
from benchmarks.markdown import join_words
from benchmarks.store import Record
from benchmarks.suite import ROOT
from benchmarks.suites import SUITES

DOCUMENT_PATH = ROOT / "docs" / "benchmarks.md"
BLOCK_PATTERN = re.compile(
    r"(?P<start><!-- generated: (?P<suite>\w+) -->).*?(?P<end><!-- end generated -->)", re.DOTALL
)
RENDERERS = {
    "rivals": sections.render_rivals,
    "designs": sections.render_designs,
    "coverage": coverage_report.render_coverage,
    "first_fits": sections.render_first_fits,
    "speed": sections.render_speed,
    "engines": sections.render_engines,
    "scale": sections.render_scale,
    "calls": sections.render_calls,
}


def render_section(suite_name: str, stored: dict[str, Record]) -> str:
    """Render the records in the order of the suite's cases, and name the cases that have none."""
    case_names = SUITES[suite_name].cases
    records = {name: stored[name] for name in case_names if name in stored}
    if not records:
        return f"None of the {len(case_names)} cases of this suite has a stored result yet."
    paragraphs = list(RENDERERS[suite_name](records))
    if missing_names := [f"`{name}`" for name in case_names if name not in records]:
        paragraphs.append(f"These cases have no stored result yet: {join_words(missing_names)}.")
    return "\n\n".join(filter(None, paragraphs))


def render_document(text: str, records: dict[str, dict[str, Record]]) -> str:
    def render_block(match: re.Match[str]) -> str:
        section = render_section(match["suite"], records.get(match["suite"], {}))
        return f"{match['start']}\n\n{section}\n\n{match['end']}"

    return BLOCK_PATTERN.sub(render_block, text)
