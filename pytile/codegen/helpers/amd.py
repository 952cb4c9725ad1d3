"""AMD's C++ helpers."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper

MACROS = """
#ifndef PT_KERNEL
#define PT_KERNEL(threads, waves) __attribute__((global, amdgpu_flat_work_group_size(threads, threads), amdgpu_waves_per_eu(waves)))
#define PT_DEVICE __attribute__((device, always_inline, nodebug)) inline  // line tables name the caller's line
#define PT_IN_DEVICE_MEMORY __attribute__((device)) static
#define PT_IN_GLOBAL __attribute__((address_space(1)))
#define PT_LDS_AT(offset) (char*)(PT_IN_LDS char*)(offset)
#define PT_PIN(x) asm("" : "+a"(x))
#define PT_SETTLE(value) asm volatile("" : "+v"(value))
#define PT_IN_LDS __attribute__((address_space(3)))
#endif
"""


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


def _fences(scope: str, llvm_scope: str) -> Helper:
    return Helper(
        names=[f"pt_{scope}_release", f"pt_{scope}_acquire"],
        needs=["pt_wait_for_global", "pt_wait_for_lds"],
        text=f"""
PT_DEVICE void pt_{scope}_release() {{
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "{llvm_scope}");
  pt_wait_for_lds();
  pt_wait_for_global();
}}
PT_DEVICE void pt_{scope}_acquire() {{ __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "{llvm_scope}"); }}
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
        names=[
            "pt_address",
            "pt_lds",
            "pt_thread_id",
            "pt_block_x",
            "pt_block_y",
            "pt_block_z",
            "pt_uniform",
        ],
        text="""
using pt_address = char*;
// All LDS is dynamic, and so starts at 0. Were it a symbol, LLVM would add that 0 to addresses in loops.
PT_DEVICE pt_address pt_lds(unsigned start = 0) { return PT_LDS_AT(start); }
PT_DEVICE unsigned pt_thread_id() { return __builtin_amdgcn_workitem_id_x(); }
PT_DEVICE int pt_block_x() { return __builtin_amdgcn_workgroup_id_x(); }
PT_DEVICE int pt_block_y() { return __builtin_amdgcn_workgroup_id_y(); }
PT_DEVICE int pt_block_z() { return __builtin_amdgcn_workgroup_id_z(); }
PT_DEVICE int pt_uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }
""",
    ),
    Helper(
        names=["pt_vector"],
        text="""
template <class T, int N> using pt_vector = T __attribute__((ext_vector_type(N)));
""",
    ),
    Helper(
        names=["pt_read"],
        text="""
template <class T> PT_DEVICE T pt_read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}
""",
    ),
    Helper(
        names=["pt_float", "pt_bits", "pt_double", "pt_bits64"],
        text="""
PT_DEVICE float pt_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
PT_DEVICE unsigned pt_bits(float x) { return __builtin_bit_cast(unsigned, x); }
PT_DEVICE double pt_double(unsigned long long bits) { return __builtin_bit_cast(double, bits); }
PT_DEVICE unsigned long long pt_bits64(double x) { return __builtin_bit_cast(unsigned long long, x); }
""",
    ),
    Helper(
        names=["pt_floor"],
        text="""
PT_DEVICE float pt_floor(float x) { return __builtin_floorf(x); }
PT_DEVICE double pt_floor(double x) { return __builtin_floor(x); }
""",
    ),
    Helper(
        names=["pt_rint"],
        text="""
PT_DEVICE float pt_rint(float x) { return __builtin_rintf(x); }
PT_DEVICE double pt_rint(double x) { return __builtin_rint(x); }
""",
    ),
    Helper(
        names=["pt_sqrt"],
        text="""
PT_DEVICE float pt_sqrt(float x) { return __builtin_sqrtf(x); }
PT_DEVICE double pt_sqrt(double x) { return __builtin_sqrt(x); }
""",
    ),
    Helper(
        names=["pt_fmax"],
        text="""
PT_DEVICE float pt_fmax(float a, float b) { return __builtin_fmaxf(a, b); }
""",
    ),
    Helper(
        names=["pt_fma"],
        text="""
PT_DEVICE float pt_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
PT_DEVICE double pt_fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
""",
    ),
    Helper(
        names=["pt_exp2"],
        text="""
PT_DEVICE float pt_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
""",
    ),
    Helper(
        names=["pt_log2"],
        text="""
PT_DEVICE float pt_log2(float x) { return __builtin_log2f(x); }
""",
    ),
    Helper(
        names=["pt_reciprocal"],
        text="""
PT_DEVICE float pt_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
""",
    ),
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
    _fences("block", "workgroup"),
    _fences("device", "agent"),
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
    Helper(
        names=["pt_copy_commit", "pt_copy_wait"],
        text="""
// Copies finish in order, so a wait counts instructions and groups need no mark.
PT_DEVICE void pt_copy_commit() { asm volatile("" ::: "memory"); }
template <int PENDING> PT_DEVICE void pt_copy_wait() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_s_waitcnt(0x0f70 | (PENDING & 15) | PENDING >> 4 << 14);  // vmcnt alone
  asm volatile("" ::: "memory");
}
""",
    ),
    Helper(
        names=["pt_wait_dscnt", "pt_wait_for_lds"],
        text="""
// A fence brings these waits, but LLVM drops them at the top of a loop if nothing is pending in the first round.
#ifdef __GFX12__
__attribute__((device)) void pt_wait_dscnt(short) __asm("llvm.amdgcn.s.wait.dscnt");
#endif
PT_DEVICE void pt_wait_for_lds() {
#if defined(__GFX9__)
  __builtin_amdgcn_s_waitcnt(0xc07f);  // lgkmcnt(0)
#elif defined(__GFX11__)
  __builtin_amdgcn_s_waitcnt(0xfc07);  // lgkmcnt(0)
#elif defined(__GFX12__)
  pt_wait_dscnt(0);
#endif
}
""",
    ),
    Helper(
        names=["pt_wait_for_global"],
        text=r"""
// On gfx9 a block's waves share one cache, which serves them in order, so there is nothing to wait for.
PT_DEVICE void pt_wait_for_global() {
#if defined(__GFX11__)
  asm volatile("s_waitcnt vmcnt(0)\n\ts_waitcnt_vscnt null, 0x0" ::: "memory");
#elif defined(__GFX12__)
  asm volatile("s_wait_loadcnt 0x0\n\ts_wait_storecnt 0x0" ::: "memory");
#endif
}
""",
    ),
    Helper(
        names=["pt_block_sync"],
        needs=["pt_wait_for_lds"],
        text="""
// A fence would also wait for every copy to LDS. These only keep the compiler from moving accesses.
PT_DEVICE void pt_block_sync() {
  asm volatile("" ::: "memory");
  pt_wait_for_lds();
#if defined(__GFX11__) && __clang_major__ < 22
  asm volatile("s_barrier");  // before the builtin, these versions wait for all loads and stores
#elif defined(__GFX12__) && __clang_major__ < 22
  asm volatile("s_barrier_signal -1");
  asm volatile("s_barrier_wait -1");
#else
  __builtin_amdgcn_s_barrier();
#endif
  asm volatile("" ::: "memory");
}
""",
    ),
    Helper(
        names=["pt_staggered_sync"],
        needs=["pt_block_sync"],
        text="""
// The hardware counts the waves that arrive, wherever in the code they do.
PT_DEVICE void pt_staggered_sync() { pt_block_sync(); }
""",
    ),
    Helper(
        names=["pt_block_sync_global"],
        needs=["pt_wait_for_global", "pt_wait_for_lds"],
        text="""
// Fences that are limited to LDS leave a wave's global stores unordered, where waves do not share a cache.
PT_DEVICE void pt_block_sync_global() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  pt_wait_for_lds();
  pt_wait_for_global();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
""",
    ),
    Helper(
        names=["pt_warp_sync"],
        text="""
PT_DEVICE void pt_warp_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
""",
    ),
    Helper(
        names=["pt_sched_barrier", "pt_sched_group_barrier"],
        text="""
// Before version 20, LLVM forgets the order of the memory accesses and barriers on either side of a hint that lets
// some instructions pass. A hint that lets none pass is safe.
#if defined(PT_CAUTIOUS)
#define pt_sched_barrier(mask)
#define pt_sched_group_barrier(mask, count, group)
#elif __clang_major__ < 20
#define pt_sched_barrier(mask) __builtin_amdgcn_sched_barrier(0)
#define pt_sched_group_barrier(mask, count, group)
#else
#define pt_sched_barrier __builtin_amdgcn_sched_barrier
#define pt_sched_group_barrier __builtin_amdgcn_sched_group_barrier
#endif
""",
    ),
    Helper(
        names=["pt_vmcnt", "pt_wait_for_loads"],
        text="""
// Only advice: the compiler still waits for what it needs, but then finds that done. The hint keeps the uses behind the
// wait, and lets only MFMAs and scalar instructions pass. LLVM 19 overlooks a wait that a hint follows.
#define pt_vmcnt(pending) __builtin_amdgcn_s_waitcnt(pending > 63 ? 0xcf7f : 0x0f70 | (pending & 15) | pending >> 4 << 14)
#if defined(__GFX9__) && __clang_major__ >= 20 && !defined(PT_CAUTIOUS)
#define pt_wait_for_loads(pending) pt_vmcnt(pending), __builtin_amdgcn_sched_barrier(12)
#elif defined(__GFX9__)
#define pt_wait_for_loads(pending) pt_vmcnt(pending)
#else
#define pt_wait_for_loads(pending)
#endif
""",
    ),
    Helper(
        names=["pt_pick"],
        text="""
// A word of a tile's elements of 16 bits, or of 8. The numbers are constants, so only the permutations are left.
PT_DEVICE unsigned pt_pick(const unsigned* tile, int a, int b) {
  if (a % 2 == 0 && b == a + 1) return tile[a / 2];
  return __builtin_amdgcn_perm(tile[b / 2], tile[a / 2], (a % 2 ? 0x0302 : 0x0100) | (b % 2 ? 0x07060000 : 0x05040000));
}
PT_DEVICE unsigned pt_pick(const unsigned* tile, int a, int b, int c, int d) {
  if (a % 4 == 0 && b == a + 1 && c == a + 2 && d == a + 3) return tile[a / 4];
  // Each pair brings the bytes beside its own too, so in a transposition two words share it.
  const auto pair = [=](int x, int y) {
    return __builtin_amdgcn_perm(tile[y / 4], tile[x / 4], (x & 2) * 0x00010001 + (y & 2) * 0x01000100 + 0x05010400);
  };
  return __builtin_amdgcn_perm(pair(c, d), pair(a, b), (a % 2 * 2 | b % 2 * 2 << 8 | c % 2 * 2 << 16 | d % 2 * 2 << 24) + 0x05040100);
}
""",
    ),
    Helper(
        names=["pt_pin_sums"],
        needs=["pt_vector"],
        text="""
// Emits nothing. It has the i-th run of sums lie together in accumulation registers.
template <int RUN, class T> PT_DEVICE void pt_pin_sums(T* sums, int i) {
  typedef pt_vector<T, RUN> __attribute__((may_alias, aligned(4))) run;
  PT_PIN(*(run*)(sums + i * RUN));
}
""",
    ),
    Helper(
        names=["pt_settle"],
        text="""
// No instruction, but arithmetic keeps its place among the loads: what makes the value stays before, and what uses it after.
template <class T> PT_DEVICE T pt_settle(T x) {
  asm volatile("" ::: "memory");
  PT_SETTLE(x);
  return x;
}
""",
    ),
    Helper(
        names=["pt_s_setprio"],
        text="""
#define pt_s_setprio __builtin_amdgcn_s_setprio
""",
    ),
]
