"""The examples in the README and the manual run, their relative links resolve, and the demo prints its table."""

import re
from pathlib import Path

import matplotlib
import pytest

from pmmstan.demo import main
from pmmstan.symbolic.parser import FUNCTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in extract_examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert "pmm" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_documented_functions_match_parser():
    lines = [line for line in (ROOT / "docs" / "families.md").read_text().splitlines() if line.startswith("- `")]
    spans = [span.partition("(")[0] for line in lines for span in re.findall("`(.*?)`", line)]
    documented_names = set(" ".join(spans).split())
    assert set(FUNCTIONS) - documented_names == {
        "Abs",
        "tgamma",
        "loggamma",
        "gammaln",
        "fmin",
        "fmax",
    } and documented_names <= set(FUNCTIONS)


def test_demo_prints_prediction_table(capsys):
    main()
    assert re.search(r"70 +0\.2300 +0\.2[23]\d\d +0\.23[89]\d", capsys.readouterr().out)
