"""The C++ helpers for gfx950's transposed reads of LDS."""

from pytile.codegen.helpers.record import Helper


def _transposed_read(bits: int, vector: str, suffix: str) -> Helper:
    return Helper(
        names=[f"pt_load_transposed_b{bits}"],
        needs=["pt_chunk", "pt_vector"],
        text=f"""
// Each 16 lanes name the rows of a box of 16 columns, 8 bytes at a time, and lane c gets column c.
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_transposed_b{bits}(const char* __restrict__ from) {{
  return __builtin_bit_cast(pt_chunk<BYTES>, __builtin_amdgcn_ds_read_tr{bits}_b64_{suffix}((PT_IN_LDS {vector}*)from));
}}
""",
    )


HELPERS = [_transposed_read(16, "pt_vector<short, 4>", "v4i16"), _transposed_read(8, "pt_vector<int, 2>", "v2i32")]
