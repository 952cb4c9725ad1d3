"""Each example checks its own results."""

import re
import runpy
from pathlib import Path

import pytest

import pytile as pt

EXAMPLES = sorted((Path(__file__).resolve().parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_it_runs_and_says_what_it_did(path, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_it_uses_only_public_names(path):
    text = path.read_text()
    assert set(re.findall(r"^(?:from|import) (pytile\S*)", text, re.M)) <= {"pytile", "pytile.ops", "pytile.torch"}
    assert not re.search(r"\._[a-z]", text)
    for alias, module in (("pt", pt), ("ep", pt.epilogue), ("lang", pt.lang)):
        assert set(re.findall(rf"\b{alias}\.(\w+)", text)) <= set(module.__all__)
