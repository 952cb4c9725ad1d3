"""The Python in the manual runs as it is written, each page from top to bottom."""

import re
from pathlib import Path

import pytest

import pytile as pt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """The page with all but its Python blanked, so that errors have the page's own line numbers."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```)", page.read_text())
    return "".join(part if at % 2 else "\n" * part.count("\n") for at, part in enumerate(parts))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page).strip()], ids=lambda page: page.name)
def test_its_code_runs(page, monkeypatch, tmp_path):
    if "import torch" in code_of(page):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    exec(compile(code_of(page), str(page), "exec"), names)
    assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_lists_the_whole_language():
    text = (ROOT / "docs" / "lang.md").read_text()
    assert [name for name in pt.lang.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_that_it_mentions_exist(page):
    modules = {"pt": pt, "ep": pt.epilogue, "lang": pt.lang, "ops": pt.ops}
    found = re.findall(r"(?<![/_\w])(pt|ep|lang|ops)\.(?!py\b|md\b)(\w+)", page.read_text())
    missing = {f"{module}.{name}" for module, name in found if not hasattr(modules[module], name)}
    assert missing <= {"pt.torch"}  # which is there only once it has been imported
