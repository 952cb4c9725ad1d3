"""AMD's C++ helpers for atomic updates."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper
from pytile.targets import Target


def _hardware_atomic(name: str) -> Helper:
    builtin = "__hip_atomic_exchange" if name == "exchange" else f"__hip_atomic_fetch_{name}"
    return Helper(
        names=[f"pt_hardware_{name}"],
        text=f"""
template <class T> PT_DEVICE T pt_hardware_{name}(T* address, T x) {{ return {builtin}(address, x, __ATOMIC_RELAXED, /* agent */ 4); }}
""",
    )


def _packed_add(dtype: str, element: str, suffix: str) -> Helper:
    return Helper(
        names=[f"pt_atomic_add_pair_{dtype}"],
        needs=["pt_vector"],
        text=f"""
PT_DEVICE void pt_atomic_add_pair_{dtype}(unsigned bits, char* tensor, long long offset, bool inside = true) {{
  using Pair = pt_vector<{element}, 2>;
  if (inside) __builtin_amdgcn_global_atomic_fadd_{suffix}((PT_IN_GLOBAL Pair*)(tensor + offset), __builtin_bit_cast(Pair, bits));
}}
""",
    )


def _pair_added_by_swaps(dtype: str) -> Helper:
    return Helper(
        names=[f"pt_atomic_add_pair_{dtype}"],
        needs=["pt_atomic_update", f"pt_from_{dtype}", f"pt_pack_{dtype}"],
        text=f"""
PT_DEVICE void pt_atomic_add_pair_{dtype}(unsigned bits, char* tensor, long long offset, bool inside = true) {{
  const float low = pt_from_{dtype}(bits), high = pt_from_{dtype}(bits >> 16);
  const auto change = [=](unsigned old) {{ return pt_pack_{dtype}(pt_from_{dtype}(old) + low, pt_from_{dtype}(old >> 16) + high); }};
  if (inside) pt_atomic_update<4>(tensor + offset, change);
}}
""",
    )


_EVERYWHERE = [
    Helper(
        names=["pt_compare_and_swap"],
        text="""
PT_DEVICE unsigned pt_compare_and_swap(unsigned* word, unsigned expected, unsigned wanted) {
  __hip_atomic_compare_exchange_strong(word, &expected, wanted, __ATOMIC_RELAXED, __ATOMIC_RELAXED, /* agent */ 4);
  return expected;
}
""",
    ),
    Helper(
        names=["pt_fetch_add"],
        text="""
template <class T> PT_DEVICE void pt_fetch_add(T* address, T x) { __hip_atomic_fetch_add(address, x, __ATOMIC_RELAXED, /* agent */ 4); }
""",
    ),
    *map(_hardware_atomic, ("add", "max", "min", "exchange", "and", "or", "xor")),
    Helper(
        names=["pt_hardware_swap_if"],
        text="""
template <class T> PT_DEVICE T pt_hardware_swap_if(T* address, T expected, T wanted) {
  __hip_atomic_compare_exchange_strong(address, &expected, wanted, __ATOMIC_RELAXED, __ATOMIC_RELAXED, /* agent */ 4);
  return expected;
}
""",
    ),
    Helper(
        names=["pt_atomic_max_int32"],
        needs=["pt_hardware_max"],
        text="""
// Floats keep to swaps, since the hardware's maximum would lose a NaN.
PT_DEVICE void pt_atomic_max_int32(int x, char* tensor, long long offset, bool inside = true) {
  if (inside) pt_hardware_max((int*)(tensor + offset), x);
}
""",
    ),
]


def helpers(target: Target) -> list[Helper]:
    if target.has("packed_atomics"):
        return [*_EVERYWHERE, _packed_add("float16", "_Float16", "v2f16"), _packed_add("bfloat16", "short", "v2bf16")]
    return [*_EVERYWHERE, *map(_pair_added_by_swaps, ("float16", "bfloat16"))]
