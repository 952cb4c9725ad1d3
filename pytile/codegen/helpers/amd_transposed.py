"""The C++ helpers for gfx950's transposed reads of LDS, and RDNA4's transposed loads from global memory."""

# ruff: noqa: E501 (generated source has 160 columns)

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


LDS_READS = [_transposed_read(16, "pt_vector<short, 4>", "v4i16"), _transposed_read(8, "pt_vector<int, 2>", "v2i32")]

GLOBAL_LOADS = [
    Helper(
        names=["pt_load_transposed_global"],
        needs=["pt_chunk", "pt_source", "pt_vector"],
        text="""
// Each 16 lanes name the rows of a box of 8 x 16, eight elements each, and lane c gets column c.
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_transposed_global(const char* tensor, long long offset, bool inside = true) {
  const auto from = (PT_IN_GLOBAL char*)pt_source(tensor, offset, inside);
  pt_chunk<BYTES> chunk;
  if constexpr (BYTES == 16) chunk = __builtin_bit_cast(pt_chunk<16>, __builtin_amdgcn_global_load_tr_b128_v8i16((PT_IN_GLOBAL pt_vector<short, 8>*)from));
  else chunk = __builtin_bit_cast(pt_chunk<8>, __builtin_amdgcn_global_load_tr_b64_v2i32((PT_IN_GLOBAL pt_vector<int, 2>*)from));
  asm volatile("" ::: "memory");  // or LLVM may move the load into a branch that uses it, where some lanes are inactive
  return chunk;
}
""",
    )
]
