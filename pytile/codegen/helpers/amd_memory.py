"""AMD's C++ helpers that load, store and copy: through pointers, through buffers, and in LDS."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper


def _buffer_load(name: str, streams: bool) -> Helper:
    cache_bits = "pt_load_once_bits" if streams else "0"
    return Helper(
        names=[name],
        needs=["pt_buffer", "pt_buffer_offset", "pt_chunk", *([cache_bits] if streams else [])],
        text=f"""
template <int BYTES> PT_DEVICE pt_chunk<BYTES> {name}(const char* tensor, int offset, bool inside = true, int shared = 0) {{
  const auto buffer = pt_buffer(tensor);
  const int at = pt_buffer_offset(offset, inside);
  pt_chunk<BYTES> chunk;
  if constexpr (BYTES == 16) chunk.word = __builtin_amdgcn_raw_buffer_load_b128(buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 8) chunk.word = __builtin_amdgcn_raw_buffer_load_b64(buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 4) chunk.word[0] = __builtin_amdgcn_raw_buffer_load_b32(buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 2) chunk.word[0] = __builtin_amdgcn_raw_buffer_load_b16(buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 1) chunk.word[0] = __builtin_amdgcn_raw_buffer_load_b8(buffer, at, shared, {cache_bits});
  return chunk;
}}
""",
    )


def _buffer_store(name: str, streams: bool) -> Helper:
    cache_bits = "pt_store_once_bits" if streams else "0"
    return Helper(
        names=[name],
        needs=["pt_buffer", "pt_buffer_offset", "pt_chunk", "pt_hold_stored", *([cache_bits] if streams else [])],
        text=f"""
template <int BYTES> PT_DEVICE void {name}(pt_chunk<BYTES> chunk, char* tensor, int offset, bool inside = true, int shared = 0) {{
  const auto buffer = pt_buffer(tensor);
  const int at = pt_buffer_offset(offset, inside);
  if constexpr (BYTES == 16) __builtin_amdgcn_raw_buffer_store_b128(chunk.word, buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 8) __builtin_amdgcn_raw_buffer_store_b64(chunk.word, buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 4) __builtin_amdgcn_raw_buffer_store_b32(chunk.word[0], buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 2) __builtin_amdgcn_raw_buffer_store_b16(chunk.word[0], buffer, at, shared, {cache_bits});
  if constexpr (BYTES == 1) __builtin_amdgcn_raw_buffer_store_b8(chunk.word[0], buffer, at, shared, {cache_bits});
  pt_hold_stored(chunk);
}}
""",
    )


def _buffer_load_in_loop(plain: str) -> Helper:
    return Helper(
        names=[f"{plain}_in_loop"],
        needs=["pt_chunk", plain],
        text=f"""
// The first mask points elsewhere than the second, so that the compiler keeps them apart, and hoists it.
// No lane that is inside has a shared offset of 1 GiB, and a greater one could wrap the others round.
template <int BYTES> PT_DEVICE pt_chunk<BYTES> {plain}_in_loop(const char* tensor, int offset, bool inside_always, bool inside_now, int shared) {{
  return {plain}<BYTES>(tensor, inside_always ? offset : 5 << 28, inside_now, shared & ((1 << 30) - 1));
}}
""",
    )


HELPERS = [
    Helper(
        names=["pt_chunk"],
        needs=["pt_vector"],
        text="""
// What one instruction moves.
template <int BYTES> struct pt_chunk { pt_vector<unsigned, BYTES / 4> word; };
template <> struct pt_chunk<2> { unsigned short word[1]; };
template <> struct pt_chunk<1> { unsigned char word[1]; };
""",
    ),
    Helper(
        names=["pt_hold_stored"],
        needs=["pt_chunk"],
        text="""
// A store of over 8 bytes reads its data late. PT_CAUTIOUS keeps the data for two wait states, and stores from merging.
template <int BYTES> PT_DEVICE void pt_hold_stored(pt_chunk<BYTES> chunk) {
#ifdef PT_CAUTIOUS
  if constexpr (BYTES > 8) asm volatile("s_nop 1" :: "v"(chunk.word) : "memory");
  else asm volatile("" ::: "memory");
#endif
}
""",
    ),
    Helper(
        names=["pt_read_global"],
        needs=["pt_chunk"],
        text="""
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_read_global(const char* from) {
  typedef pt_chunk<BYTES> __attribute__((may_alias)) raw;
  return *(const raw*)from;
}
""",
    ),
    Helper(
        names=["pt_zeros", "pt_source"],
        text="""
// A masked lane reads zeros from here. A branch round the load would keep the compiler from counting loads in flight.
PT_IN_DEVICE_MEMORY unsigned pt_zeros[4] __attribute__((aligned(16)));
PT_DEVICE const char* pt_source(const char* tensor, long long offset, bool inside) {
  return (const char*)(inside ? (PT_IN_GLOBAL const char*)tensor + offset : (PT_IN_GLOBAL const char*)pt_zeros);
}
""",
    ),
    Helper(
        names=["pt_load_global"],
        needs=["pt_chunk", "pt_read_global", "pt_source"],
        text="""
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_global(const char* tensor, long long offset, bool inside = true) {
  return pt_read_global<BYTES>(pt_source(tensor, offset, inside));
}
""",
    ),
    Helper(
        names=["pt_load_global_once"],
        needs=["pt_chunk", "pt_source"],
        text="""
// For data that is read once, which the caches should evict first.
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_global_once(const char* tensor, long long offset, bool inside = true) {
  const char* from = pt_source(tensor, offset, inside);
  pt_chunk<BYTES> chunk;
  if constexpr (BYTES < 4) chunk.word[0] = __builtin_nontemporal_load((decltype(+chunk.word))from);
  else chunk.word = __builtin_nontemporal_load((decltype(&chunk.word))from);
  return chunk;
}
""",
    ),
    Helper(
        names=["pt_store_global_once"],
        needs=["pt_chunk", "pt_hold_stored"],
        text="""
// For data that will not be read soon, which the caches should evict first.
template <int BYTES> PT_DEVICE void pt_store_global_once(pt_chunk<BYTES> chunk, char* tensor, long long offset, bool inside = true) {
  if (!inside) return;
  if constexpr (BYTES < 4) {
    typedef __typeof__(chunk.word[0]) __attribute__((may_alias)) raw;
    __builtin_nontemporal_store(chunk.word[0], (raw*)(tensor + offset));
  } else {
    __builtin_nontemporal_store(chunk.word, (decltype(&chunk.word))(tensor + offset));  // a vector may alias anything
  }
  pt_hold_stored(chunk);
}
""",
    ),
    Helper(
        names=["pt_write_global"],
        needs=["pt_chunk", "pt_hold_stored"],
        text="""
template <int BYTES> PT_DEVICE void pt_write_global(char* to, pt_chunk<BYTES> chunk) {
  typedef pt_chunk<BYTES> __attribute__((may_alias)) raw;
  *(raw*)to = chunk;
  pt_hold_stored(chunk);
}
""",
    ),
    Helper(
        names=["pt_lds_pointer"],
        needs=["pt_address"],
        text="""
PT_DEVICE char* pt_lds_pointer(pt_address address) { return address; }
""",
    ),
    Helper(
        names=["pt_load_lds"],
        needs=["pt_chunk", "pt_read_global"],
        text="""
// Before an access to LDS through a pointer that is not `__restrict__`, LLVM waits for every copy to LDS.
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_lds(const char* __restrict__ from, bool inside = true) {
  pt_chunk<BYTES> chunk = {};
  if (inside) chunk = pt_read_global<BYTES>(from);
  return chunk;
}
""",
    ),
    Helper(
        names=["pt_store_lds"],
        needs=["pt_chunk", "pt_store_global"],
        text="""
template <int BYTES> PT_DEVICE void pt_store_lds(pt_chunk<BYTES> chunk, char* __restrict__ to, bool inside = true) {
  pt_store_global(chunk, to, 0, inside);
}
""",
    ),
    Helper(
        names=["pt_buffer", "pt_buffer_offset"],
        needs=["pt_buffer_flags"],
        text="""
// A buffer spans 1 GiB. Masked lanes point past it, where loads give 0 and stores are dropped, so nothing branches.
PT_DEVICE auto pt_buffer(const char* tensor) { return __builtin_amdgcn_make_buffer_rsrc((char*)tensor, 0, 1 << 30, pt_buffer_flags); }
PT_DEVICE int pt_buffer_offset(int offset, bool inside) { return inside ? offset : 3 << 29; }
""",
    ),
    Helper(
        names=["pt_load_once_bits", "pt_store_once_bits"],
        text="""
// The cache bits that LLVM gives a nontemporal access through a pointer.
#if defined(__GFX12__)
constexpr int pt_load_once_bits = 1, pt_store_once_bits = 1;  // th:NT
#elif defined(__GFX11__)
constexpr int pt_load_once_bits = 6, pt_store_once_bits = 7;  // slc dlc, and glc
#elif defined(__gfx90a__)
constexpr int pt_load_once_bits = 3, pt_store_once_bits = 3;  // glc slc
#else
constexpr int pt_load_once_bits = 2, pt_store_once_bits = 2;  // nt
#endif
""",
    ),
    _buffer_store("pt_store_buffer", streams=False),
    _buffer_store("pt_store_buffer_once", streams=True),
    _buffer_load("pt_load_buffer", streams=False),
    _buffer_load("pt_load_buffer_once", streams=True),
    _buffer_load_in_loop("pt_load_buffer"),
    _buffer_load_in_loop("pt_load_buffer_once"),
    Helper(
        names=["pt_buffer_to_lds", "pt_async_copy"],
        needs=["pt_address", "pt_buffer_flags", "pt_buffer_offset", "pt_vector"],
        text="""
// hiprtc 6.3 lacks the builtin, so this names LLVM's intrinsic. Lane l's data lands at `to + l * BYTES`.
#ifndef PT_BUFFER_TO_LDS
__attribute__((device)) void pt_buffer_to_lds(pt_vector<int, 4>, PT_IN_LDS void*, int, int, int, int, int) __asm("llvm.amdgcn.raw.buffer.load.lds");
#endif
template <int BYTES> PT_DEVICE void pt_async_copy(pt_address to, const char* tensor, int offset, bool inside = true, int shared = 0) {
  const auto address = (unsigned long long)tensor;
  const pt_vector<int, 4> buffer = {int(address), int(address >> 32), 1 << 30, pt_buffer_flags};
  pt_buffer_to_lds(buffer, (PT_IN_LDS void*)to, BYTES, pt_buffer_offset(offset, inside), shared, 0, 0);
}
""",
    ),
    Helper(
        names=["pt_async_copy_in_loop"],
        needs=["pt_address", "pt_async_copy"],
        text="""
// With two masks and a shared offset, as a buffer's load in a loop has them.
template <int BYTES> PT_DEVICE void pt_async_copy_in_loop(pt_address to, const char* tensor, int offset, bool inside_always, bool inside_now, int shared) {
  pt_async_copy<BYTES>(to, tensor, inside_always ? offset : 5 << 28, inside_now, shared & ((1 << 30) - 1));
}
""",
    ),
]
