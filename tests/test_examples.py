"""Each example checks its own results."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import pytile as pt

EXAMPLES = sorted((Path(__file__).resolve().parents[1] / "examples").glob("*.py"))
[PARALLEL] = [path for path in EXAMPLES if "torchrun" in path.read_text()]
LLAMA = PARALLEL.with_name("llama.py")  # test_llama.py runs it


def run_alone(path, capsys, monkeypatch, tmp_path):
    if "import torch" in path.read_text():
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


def run_on_two_ranks(path):
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    result = subprocess.run(
        [sys.executable, *torchrun, path], env=os.environ | loopback, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout.count("the sum is right")) == (0, 2), result.stderr


@pytest.mark.parametrize(
    "path", [path for path in EXAMPLES if path not in (PARALLEL, LLAMA)], ids=lambda path: path.stem
)
def test_it_runs_and_says_what_it_did(path, capsys, monkeypatch, tmp_path):
    run_alone(path, capsys, monkeypatch, tmp_path)


def test_two_ranks_make_one_layer():
    run_on_two_ranks(PARALLEL)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_it_uses_only_public_names(path):
    text = path.read_text()
    assert set(re.findall(r"^(?:from|import) (pytile\S*)", text, re.M)) <= {"pytile", "pytile.ops", "pytile.torch"}
    assert not re.search(r"\._[a-z]", text)
    for alias, module in (("pt", pt), ("ep", pt.epilogue), ("lang", pt.lang)):
        assert set(re.findall(rf"\b{alias}\.(\w+)", text)) <= set(module.__all__)
