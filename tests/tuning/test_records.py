"""records-1.json stands for what users have stored in version 1. Never change it: add a file for a new version."""

import json
import multiprocessing
from pathlib import Path

import pytest

import pytile as pt
from pytile.ops import Gemm
from pytile.tuning import records
from tests.amd_host.device import HostDevice
from tests.support import normal

STORED = (Path(__file__).parent / "records-1.json").read_text()
[RECORD] = json.loads(STORED)["records"]


def with_bias(c, bias):
    return c + bias


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.json"


def tuned(path):
    with HostDevice("gfx942", 304).installed():
        return pt.tune(Gemm(epilogue=with_bias), normal(64, 96), normal(96, 64), bias=1, records=path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_whole(path, encoding):
    path.write_text(STORED, encoding, newline="\r\n")
    flags = dict.fromkeys(["pad_m", "pad_n", "pad_k", "persistent", "realign"], False)
    assert tuned(path) == Gemm(
        epilogue=with_bias,
        shape=pt.TileGemmShape((64, 64, 32), (2, 1, 1), (32, 32, 16)),
        partitioner=pt.GemmSpatiallyLocalTilePartitioner(8, 16),
        pipeline=pt.GemmPipelineMem("interwave"),
        split_k=3,
        traits=pt.TileGemmTraits(**flags, transpose_c=True, blocks_per_cu=1),
        target="gfx942",
        out_dtype="float16",
    )


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (STORED, "", "the JSON is damaged"),
        (STORED[200:], "", r"the JSON is damaged \(.*line 7"),
        (STORED, "[]", 'it lacks "format"'),
        ('"version": 1', '"version": 2', "a newer pytile wrote them in version 2, and this one reads 1"),
        ('"version": 1', '"version": "one"', 'it needs "version": 1'),
        ('"seconds": 1.5e-05', '"seconds": null', '"seconds" of record 1 is missing or damaged'),
        ("GemmPipelineMem", "__import__", "no part called '__import__'"),
        ('"m01"', '"m02"', "m02"),
        ('"split_k": 3', '"split_k": -3', "split_k=-3"),
        ('"split_k": 3', '"out_dtype": "int8"', "'out_dtype' is no field that is tuned"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_or_newer_file_is_explained_and_left_alone(path, old, new, reason):
    path.write_text(text := STORED.replace(old, new))
    with pytest.raises(pt.SpecError, match=f"records.json cannot be used: .*{reason}.* left as it is"):
        tuned(path)
    assert path.read_text() == text


def test_a_file_that_was_damaged_meanwhile_is_not_overwritten(path):
    path.write_text("{")
    with pytest.raises(pt.SpecError, match="damaged"):
        records.merge(path, RECORD)
    assert path.read_text() == "{"


def test_merging_keeps_what_it_does_not_know_and_the_longer_search(path):
    path.write_text(json.dumps(json.loads(STORED) | {"note": "ours"}))
    path.chmod(0o640)
    for seconds, budget in [(2e-5, 60), (1e-5, 5), (3e-5, 60)]:
        records.merge(path, RECORD | {"seconds": seconds, "budget": budget})
    content = json.loads(path.read_text())
    assert (content["note"], content["records"]) == ("ours", [RECORD | {"seconds": 2e-5, "budget": 60}])
    assert path.stat().st_mode & 0o777 == 0o640


def add_ten(path, worker):
    for number in range(10):
        records.merge(path, RECORD | {"arguments": {"n": 10 * worker + number}})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_lose_none_of_each_others_records(path):
    workers = [multiprocessing.get_context("fork").Process(target=add_ten, args=(path, n)) for n in range(6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert sorted(record["arguments"]["n"] for record in json.loads(path.read_text())["records"]) == [*range(60)]
