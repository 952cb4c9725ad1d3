"""Host arrays are traced for the machine's GPU, and simulating them starts no driver."""

import os
import shutil
import subprocess
import types
from pathlib import Path

import pytest

from pytile.runtime import inventory
from pytile.runtime.device import find_device
from tests.runtime.test_device import python

STAND_IN = Path(__file__).parent / "stand_in"
FILTERS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
SIMULATE_THEN_FORK = """
import multiprocessing, sys
import numpy as np
import pytile as pt
from pytile.runtime.device import find_device

a, gemm = np.ones((8, 8), "float16"), pt.ops.Gemm()
assert np.all(gemm(a, a) == 8)
plan = gemm.plan(a, a)
assert not {"hip", "cuda.bindings.driver"} & set(sys.modules)

def in_child():
    device = find_device()
    if "launch" in sys.argv:
        assert np.all(gemm(a, a, mode="gpu") == 8)
    return (device.target.name, device.compute_units) if device else ()

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(plan.spec.target, plan._compute_units, "|", *pool.apply_async(in_child).get(120))
"""


def skip_if_not_listed():
    if find_device().target.vendor == "amd" and not os.path.exists("/dev/kfd"):
        pytest.skip("Linux does not list this GPU, as under an emulator")


@pytest.mark.gpu
def test_on_a_real_gpu_a_child_launches_what_its_parent_simulated():
    skip_if_not_listed()
    card = f"{find_device().target.name} {find_device().compute_units}"
    assert python("-c", SIMULATE_THEN_FORK, "launch").strip() == f"{card} | {card}"


@pytest.mark.gpu
def test_a_real_gpu_is_listed_as_its_driver_describes_it():
    skip_if_not_listed()
    try:
        card = inventory._amd_card() or inventory._nvidia_card()
    except inventory._Undecided:
        pytest.skip("only the driver can describe this machine's cards")
    assert card is find_device().target


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    """The environment in which NVIDIA's libraries are stand-ins. The driver's first card is an sm_90 of 100 units."""
    pytest.importorskip("cuda.bindings")
    if not shutil.which("cc") or os.path.exists("/dev/kfd"):
        pytest.skip("needs a C compiler, and no AMD GPU")
    folder = tmp_path_factory.mktemp("nvidia")
    for source, library in (("gpu.c", "libcuda.so.1"), ("nvml.c", "libnvidia-ml.so.1")):
        subprocess.run(["cc", "-shared", "-fPIC", STAND_IN / source, "-o", folder / library, "-ldl"], check=True)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}


@pytest.fixture(autouse=True)
def unfiltered(request, monkeypatch):
    for name in () if request.node.get_closest_marker("gpu") else (*FILTERS, *inventory._AMD_OVERRIDES):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("cards", "traced_for"), [("HH", "sm_90 132"), ("AH", "sm_90 100")])
def test_a_child_can_open_the_gpu_after_its_parent_has_simulated(nvidia, cards, traced_for):
    assert python("-c", SIMULATE_THEN_FORK, STAND_IN_CARDS=cards, **nvidia).strip() == f"{traced_for} | sm_90 100"


def test_nvidias_cards(nvidia):
    script = """
import os
from pytile.runtime import inventory

plain, hidden = [("A", None), ("L", "0"), ("HH", "1,0")], [("H", ""), ("H", "-1")]
for cards, visible in [*plain, *hidden, ("H", "1"), ("H", "GPU-5e"), ("M", None), ("", None)]:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({"STAND_IN_CARDS": cards} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))
    try:
        target = inventory._nvidia_card()
        print(f"{target} {target.compute_units}" if target else "none")
    except inventory._Undecided:
        print("ask")
"""
    expected = ["sm_80 108", "sm_89 58", "sm_90 132", "none", "none", "ask", "ask", "ask", "ask"]
    assert python("-c", script, **nvidia).splitlines() == expected


MI300X, MI210, RX7900, UNKNOWN = (90402, 1216, 4), (90010, 416, 4), (110000, 192, 2), (90006, 240, 4)


@pytest.mark.parametrize(
    ("nodes", "withheld", "environment", "expected"),
    [
        ([MI300X, MI300X], [], {}, ("gfx942", 304)),
        ([MI210], [], {"HIP_VISIBLE_DEVICES": "0"}, ("gfx90a", 104)),
        ([RX7900], [], {}, ("gfx1100", 48)),
        ([(90402, 912, 4)], [], {}, ("gfx942", 228)),
        ([(110501, 80, 2)], [], {}, ("gfx1151", 20)),
        ([(120000, 64, 2)], [], {}, ("gfx1200", 16)),
        ([UNKNOWN, MI210], [0], {}, ("gfx90a", 104)),
        ([MI300X, MI300X], [], {"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "0"}, ("gfx942", 304)),
        ([MI300X, MI300X], [], {"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "1"}, "the driver's"),
        ([MI300X], [], {"HIP_VISIBLE_DEVICES": ""}, "the driver's"),
        ([RX7900], [], {"HSA_OVERRIDE_GFX_VERSION": "12.0.1"}, "the driver's"),
        ([MI210, RX7900], [], {}, "the driver's"),
        ([UNKNOWN], [], {}, "the driver's"),
    ],
)
def test_amds_cards(nodes, withheld, environment, expected, tmp_path, monkeypatch):
    (tmp_path / "dri").mkdir()
    (tmp_path / "kfd").touch()
    for number, (version, simds, in_each) in enumerate([*nodes, (0, 0, 0)]):  # the last is a CPU
        node = tmp_path / "nodes" / str(number)
        node.mkdir(parents=True)
        (node / "properties").write_text(
            f"simd_count {simds}\nsimd_per_cu {in_each}\n"
            f"gfx_target_version {version}\ndrm_render_minor {128 + number}\n"
        )
        if number not in withheld:
            (tmp_path / "dri" / f"renderD{128 + number}").touch()
    monkeypatch.setattr(inventory, "_DEVICES", tmp_path)
    monkeypatch.setattr(inventory, "_TOPOLOGY", tmp_path / "nodes")
    monkeypatch.setattr(inventory, "package_dir", lambda name: tmp_path)
    monkeypatch.setattr(inventory, "find_runtime", lambda: tmp_path)
    monkeypatch.setattr(
        subprocess,
        "run",
        lambda *args, **kwargs: types.SimpleNamespace(returncode=0, stdout="card:\ngfx950 7 163840\n"),
    )
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    target = inventory.first_target.__wrapped__()
    assert (target.name, target.compute_units) == (("gfx950", 7) if expected == "the driver's" else expected)


@pytest.mark.parametrize(
    ("capability", "cores", "expected"),
    [((8, 6), 10496, ("sm_86", 82)), ((10, 0), 18944, ("sm_100", 148)), ((12, 0), 21760, ("sm_120", 170))],
)
def test_nvmls_cores_give_the_multiprocessors(capability, cores, expected):
    target = inventory._nvml_card(*capability, cores, mig=0)
    assert (target.name, target.compute_units) == expected
