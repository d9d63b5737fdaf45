"""The manual's code runs, its links resolve, and its reference is complete."""

import re
import runpy
from pathlib import Path

import pytest

import jaxcart

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# These pages compile kernels that few tests share.
SLOW_PAGES = {"data", "ensembles", "explain", "fit_trees", "rpart", "scaling", "testing", "trees"}


def read_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def list_anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^a-z0-9_ -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES))
        for page in PAGES
        if read_code_blocks(page)
    ],
)
def test_code_blocks_run(page):
    namespace = {"__name__": "__main__"}
    for block in read_code_blocks(page):
        exec(compile(block, f"<{page.name}>", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_source_paths_exist():
    pages = [ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text("utf-8") for page in pages)
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)
    assert paths
    assert [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "jaxcart" / p).exists()
    ] == []


def test_reference_lists_all_public_names():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = [*jaxcart.__all__, *jaxcart.testing.__all__, *jaxcart.testing.strategies.__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


def test_changelog_has_current_version():
    assert f"\n## {jaxcart.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.mark.parametrize(
    "name", ["prune_iris", "rank_models", pytest.param("real_table", marks=pytest.mark.slow)]
)
def test_example_runs(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert re.search(r"\d\.\d", capsys.readouterr().out)
