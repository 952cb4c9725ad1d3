"""The kernels' cases of everyday-workloads.json. Its models are in models.py."""

import json
import pathlib
from collections.abc import Iterator

from measure import Case
from problems import DIRECTIONS, Contraction, Conv, Grouped, Matmul
from suites import conv_case, permute_case

WORKLOADS = json.loads(pathlib.Path(__file__).with_name("everyday-workloads.json").read_text())


def gemm() -> Iterator[Case]:
    for case in WORKLOADS["gemm"]["cases"]:
        a, b = tuple(case["a"]), tuple(case["b"])
        numbers = {name: case[name] for name in ("dtype", "precision") if name in case}
        name = ", ".join([" by ".join("x".join(map(str, shape)) for shape in (a, b)), *numbers.values()])
        yield Matmul(a, b, "rc" if len(b) == 2 else "rr", **numbers).case(name, "torch.matmul")


def grouped() -> Iterator[Case]:
    for case in WORKLOADS["grouped"]["cases"]:
        problem = Grouped(case["groups"], case["rows"], case["n"], case["k"])
        yield problem.case(f"{problem.groups} groups, {problem.rows}x{problem.n}x{problem.k}", "torch._grouped_mm")


def contraction() -> Iterator[Case]:
    for case in WORKLOADS["contraction"]["cases"]:
        problem = Contraction(case["spec"], case["sizes"])
        measured = problem.case(case["spec"], "torch.einsum")
        measured.beside["the equal GEMM"] = problem.as_matmul().case("", "").ours
        yield measured


def conv() -> Iterator[Case]:
    for direction in DIRECTIONS:
        for case in WORKLOADS["conv"]["cases"]:
            if direction == "backward data" and case["c"] == 3:  # an image needs no gradient
                continue
            size, taps, stride = case["size"], case["filter"], case["stride"]
            sizes = (case["n"], case["c"], case["k"], (size, size), (taps, taps))
            geometry = {"stride": stride, "padding": 0 if taps == stride else taps // 2, "groups": case["groups"]}
            yield conv_case(Conv(direction, *sizes, **geometry, order="last" if case["order"] == "NHWC" else "first"))


def permute() -> Iterator[Case]:
    for case in WORKLOADS["permute"]["cases"]:
        yield permute_case(case["shape"], case["axes"], case["dtype"])


SUITES = {f"everyday-{suite.__name__}": suite for suite in (gemm, grouped, contraction, conv, permute)}
