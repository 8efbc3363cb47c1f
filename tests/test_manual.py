"""The examples and the code in the docs."""

import doctest
import re
import runpy
import shutil

import pytest
import torch
from support import ROOT, needs_geometric

import torchmask as tm
from bench import report
from torchmask._integrations import tally

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    ROOT / "bench/results/README.md",
]


MARKS = {"uneven_text": pytest.mark.download, "graph_attention": needs_geometric}
EXAMPLES = [
    pytest.param(path, id=path.stem, marks=MARKS.get(path.stem, ()))
    for path in sorted(ROOT.glob("examples/*.py"))
]


@pytest.mark.parametrize("path", EXAMPLES)
def test_example(path, device, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    runpy.run_path(str(path), run_name="__main__")
    assert "agrees with torch" in capsys.readouterr().out


def code_in(page):
    return "\n".join(re.findall(r"```pycon\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_code_in_the_docs(page, monkeypatch):
    # The report must be that of a fresh process.
    for name in ("positions", "notes", "_calls"):
        monkeypatch.setattr(tally, name, type(getattr(tally, name))())
    monkeypatch.setattr(tally, "route_counts", dict)
    names = {"torch": torch, "tm": tm}
    test = doctest.DocTestParser().get_doctest(code_in(page), names, page.name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert result.attempted > 0
    assert result.failed == 0


def test_the_reference_names_everything_public():
    text = "".join(page.read_text() for page in [ROOT / "docs/api.md", *ROOT.glob("docs/api/*.md")])
    assert [
        name for name in tm.__all__ + tm.nn.__all__ if not re.search(rf"\b{name}\b", text)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_figures_are_those_of_the_stored_results(tmp_path):
    for name in report.PAGES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    report.write(ROOT / "bench/results", tmp_path)
    for name in report.PAGES:
        assert (tmp_path / name).read_text() == (ROOT / name).read_text()
