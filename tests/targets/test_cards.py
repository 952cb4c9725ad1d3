"""A device's own card, and which devices run whose source."""

import copy
import pickle
import re
from pathlib import Path

import pytest

from pytile.targets import TARGET_NAMES, TARGETS, can_run, get_target, instructions, target_of_device, target_on

KIB = 1024
NVIDIA = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121"]
BLACKWELL = NVIDIA[4:]


@pytest.mark.parametrize(
    ("name", "vendor", "warp_size", "lds_bytes", "compute_units", "register_file", "max_registers", "features"),
    [
        ("gfx90a", "amd", 64, 65536, 104, 131072, 512, "buffer async_copy"),
        ("gfx942", "amd", 64, 65536, 304, 131072, 512, "buffer async_copy"),
        ("gfx950", "amd", 64, 163840, 256, 131072, 512, "buffer async_copy"),
        ("gfx1100", "amd", 32, 65536, 48, 196608, 256, "buffer"),
        ("gfx1201", "amd", 32, 65536, 32, 196608, 256, "buffer"),
        ("sm_80", "nvidia", 32, 166912, 108, 65536, 255, "async_copy ldmatrix"),
        ("sm_90", "nvidia", 32, 232448, 132, 65536, 255, "async_copy ldmatrix stmatrix tma wgmma"),
    ],
)
def test_a_released_name_keeps_its_meaning(
    name, vendor, warp_size, lds_bytes, compute_units, register_file, max_registers, features
):
    target = get_target(name)
    assert (target.name, repr(target), target.vendor, target.warp_size) == (name, name, vendor, warp_size)
    assert (target.lds_bytes, target.compute_units, target.max_threads) == (lds_bytes, compute_units, 1024)
    assert (target.register_file, target.max_registers) == (register_file, max_registers)
    assert [*filter(target.has, ["buffer", "async_copy", "ldmatrix", "stmatrix", "tma", "wgmma"])] == features.split()


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_there_is_one_target_for_a_name_and_a_card(name):
    target = get_target(name)
    assert TARGETS[name] is target
    assert target_of_device(name, target.compute_units, target.lds_bytes) is target
    smaller = target_of_device(name, 2)
    assert smaller is target_of_device(name, 2) and smaller is not target and smaller.family is target.family
    assert pickle.loads(pickle.dumps(smaller)) is smaller and copy.deepcopy(target) is target


def test_the_main_targets_have_every_matrix_instruction():
    def all_of(targets):
        return {each for target in targets for dtype in target.operand_dtypes for each in instructions(target, dtype)}

    assert all_of(TARGETS.values()) == all_of(map(get_target, TARGET_NAMES))


@pytest.mark.parametrize(
    ("architecture", "compute_units", "chiplets", "l2_mib"),
    [
        pytest.param("gfx942", 304, 8, 32, id="MI300X and MI325X"),
        pytest.param("gfx942", 152, 4, 16, id="half an MI300X"),
        pytest.param("gfx942", 38, 1, 4, id="an eighth of an MI300X"),
        pytest.param("gfx942", 228, 6, 24, id="MI300A"),
        pytest.param("gfx942", 76, 2, 8, id="a third of an MI300A"),
        pytest.param("gfx942", 80, 4, 16, id="MI308X"),
        pytest.param("gfx942", 20, 1, 4, id="a quarter of an MI308X"),
        pytest.param("gfx942", 97, 1, 4, id="masked units"),
        pytest.param("gfx950", 256, 8, 32, id="MI355X"),
        pytest.param("gfx950", 64, 2, 8, id="a quarter of an MI355X"),
        pytest.param("gfx90a", 110, 1, 8, id="one die of an MI250X"),
        pytest.param("sm_90", 114, 1, 50, id="H100 PCIe"),
    ],
)
def test_the_chiplets_follow_from_the_compute_units(architecture, compute_units, chiplets, l2_mib):
    card = target_of_device(architecture, compute_units).card
    assert (card.compute_units, card.chiplets, card.l2_bytes) == (compute_units, chiplets, l2_mib * KIB * KIB)


def test_a_partition_has_its_share_of_the_rates():
    whole, half = get_target("gfx942").card, target_of_device("gfx942", 152).card
    assert (half.memory_bandwidth, half.matrix_rate) == (whole.memory_bandwidth / 2, whole.matrix_rate / 2)
    assert half.clock == whole.clock


@pytest.mark.parametrize(("reported", "planned"), [(48 * KIB, 48 * KIB), (None, 99 * KIB), (128 * KIB, 99 * KIB)])
def test_a_device_has_the_lds_that_it_reports_up_to_its_architectures(reported, planned):
    assert target_of_device("sm_86", 82, reported).lds_bytes == planned


def test_any_other_8x_is_served_as_sm_80():
    target = target_of_device("sm_88", 12, 99 * KIB)
    assert (target.name, target.card.architecture, target.lds_bytes) == ("sm_80", "sm_88", 99 * KIB)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_110", "gfx906", "gfx1030", ""])
def test_an_unknown_architecture_has_no_target(architecture):
    assert target_of_device(architecture, 64) is None


@pytest.mark.parametrize(
    ("kernels", "devices"),
    [
        (["gfx90a"], ["gfx90a"]),
        (["gfx942"], ["gfx942"]),
        (["gfx950"], ["gfx950"]),
        (["gfx1100", "gfx1101", "gfx1102", "gfx1151"], ["gfx1100", "gfx1101", "gfx1102", "gfx1151"]),
        (["gfx1200", "gfx1201"], ["gfx1200", "gfx1201"]),
        (["sm_80", "sm_86"], NVIDIA),
        (["sm_89"], ["sm_89", "sm_90", *BLACKWELL]),
        (["sm_90"], ["sm_90"]),
        (BLACKWELL, ["sm_90", *BLACKWELL]),
    ],
    ids=lambda names: names[0],
)
def test_which_devices_run_a_kernel(kernels, devices):
    for kernel in map(get_target, kernels):
        assert [name for name in TARGET_NAMES if can_run(target_of_device(name, 10), kernel)] == devices


def test_a_named_target_takes_the_card_of_a_device_that_runs_it():
    mi300a, rtx_4090 = target_of_device("gfx942", 228), target_of_device("sm_89", 128)
    assert target_on(mi300a, "gfx942") is mi300a
    assert target_on(mi300a, "sm_80") is get_target("sm_80")
    older = target_on(rtx_4090, "sm_80")
    assert (older.name, older.family.name, older.lds_bytes, older.compute_units) == ("sm_80", "ampere", 99 * KIB, 128)
    assert target_on(get_target("sm_90"), "sm_80").lds_bytes == 163 * KIB


def test_the_manual_lists_each_card_as_it_is():
    manual = (Path(__file__).parents[2] / "docs" / "cards.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (\w+) \| [^|]+ \|((?: [\d.]+ \|){6})$", manual, re.M)
    assert [name for name, _, _ in rows] == list(TARGET_NAMES)
    for name, family, cells in rows:
        target = get_target(name)
        card = target.card
        sizes = [card.compute_units, card.lds_bytes / KIB, card.l2_bytes / KIB**2]
        rates = [card.clock / 1e6, card.memory_bandwidth / 1e9, card.matrix_rate / 1e12]
        assert family == target.family.name
        assert [float(cell) for cell in cells.replace("|", " ").split()] == pytest.approx([*sizes, *rates])


@pytest.mark.parametrize(
    ("name", "architecture", "compute_units", "memory_gib", "terabytes", "teraflops"),
    [
        ("MI210", "gfx90a", 104, 64, 1.638, 181),
        ("MI250X", "gfx90a", 110, 64, 1.638, 191.5),
        ("MI300A", "gfx942", 228, 128, 5.3, 981),
        ("MI300X", "gfx942", 304, 192, 5.3, 1307),
        ("MI325X", "gfx942", 304, 256, 6.0, 1307),
        ("MI355X", "gfx950", 256, 288, 8.0, 2517),
    ],
)
def test_a_device_is_its_named_card(name, architecture, compute_units, memory_gib, terabytes, teraflops):
    target = target_of_device(architecture, compute_units, memory_bytes=memory_gib * KIB**3 - KIB**2)
    assert target is get_target(name) and target.name == architecture
    assert (target.card.memory_bandwidth, target.card.matrix_rate) == pytest.approx(
        (terabytes * 1e12, teraflops * 1e12)
    )
