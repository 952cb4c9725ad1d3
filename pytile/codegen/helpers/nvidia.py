"""NVIDIA's C++ helpers."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper

MACROS = """
#define PT_DEVICE __device__ __forceinline__
"""


def _matrix_moves(name: str, modifier: str) -> list[Helper]:
    """The load and the store of 8x8 matrices in LDS. `modifier` is PTX's."""
    load = Helper(
        names=[f"pt_load_{name}"],
        needs=["pt_address", "pt_chunk"],
        text=f"""
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_{name}(pt_address row) {{
  pt_chunk<BYTES> c;
  if constexpr (BYTES == 16)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
                 : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2{modifier}.shared.b16 {{%0, %1}}, [%2];"
                 : "=r"(c.word[0]), "=r"(c.word[1]) : "r"(row) : "memory");
  return c;
}}
""",
    )
    store = Helper(
        names=[f"pt_store_{name}"],
        needs=["pt_address", "pt_chunk"],
        text=f"""
template <int BYTES> PT_DEVICE void pt_store_{name}(pt_chunk<BYTES> c, pt_address row) {{
  if constexpr (BYTES == 16)
    asm volatile("stmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 [%0], {{%1, %2, %3, %4}};"
                 :: "r"(row), "r"(c.word[0]), "r"(c.word[1]), "r"(c.word[2]), "r"(c.word[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2{modifier}.shared.b16 [%0], {{%1, %2}};"
                 :: "r"(row), "r"(c.word[0]), "r"(c.word[1]) : "memory");
}}
""",
    )
    return [load, store]


def _hardware_atomic(name: str) -> Helper:
    builtin = "atomicExch" if name == "exchange" else f"atomic{name.capitalize()}"
    return Helper(
        names=[f"pt_hardware_{name}"],
        text=f"""
template <class T> PT_DEVICE T pt_hardware_{name}(T* address, T x) {{ return {builtin}(address, x); }}
""",
    )


def _fences(scope: str, ptx_scope: str) -> Helper:
    return Helper(
        names=[f"pt_{scope}_release", f"pt_{scope}_acquire"],
        text=f"""
PT_DEVICE void pt_{scope}_release() {{ asm volatile("fence.acq_rel.{ptx_scope};" ::: "memory"); }}
PT_DEVICE void pt_{scope}_acquire() {{ asm volatile("fence.acq_rel.{ptx_scope};" ::: "memory"); }}
""",
    )


HELPERS = [
    Helper(
        names=[
            "pt_address",
            "pt_lds_bytes",
            "pt_lds",
            "pt_thread_id",
            "pt_block_x",
            "pt_block_y",
            "pt_block_z",
            "pt_uniform",
        ],
        text="""
using pt_address = unsigned;  // in LDS
extern __shared__ __align__(1024) char pt_lds_bytes[];
PT_DEVICE pt_address pt_lds() { return pt_address(__cvta_generic_to_shared(pt_lds_bytes)); }
PT_DEVICE unsigned pt_thread_id() { return threadIdx.x; }
PT_DEVICE int pt_block_x() { return blockIdx.x; }
PT_DEVICE int pt_block_y() { return blockIdx.y; }
PT_DEVICE int pt_block_z() { return blockIdx.z; }
PT_DEVICE int pt_uniform(int x) { return __shfl_sync(~0u, x, 0); }  // shows the compiler that the lanes agree
""",
    ),
    Helper(
        names=["pt_float", "pt_bits", "pt_double", "pt_bits64"],
        text="""
PT_DEVICE float pt_float(unsigned bits) { return __uint_as_float(bits); }
PT_DEVICE unsigned pt_bits(float x) { return __float_as_uint(x); }
PT_DEVICE double pt_double(unsigned long long bits) { return __longlong_as_double(bits); }
PT_DEVICE unsigned long long pt_bits64(double x) { return __double_as_longlong(x); }
""",
    ),
    Helper(
        names=["pt_from_float16"],
        text="""
PT_DEVICE float pt_from_float16(unsigned bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
  return x;
}
""",
    ),
    Helper(
        names=["pt_pack_float16"],
        text="""
PT_DEVICE unsigned pt_pack_float16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
""",
    ),
    Helper(
        names=["pt_pack_bfloat16"],
        text="""
PT_DEVICE unsigned pt_pack_bfloat16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
""",
    ),
    Helper(
        names=["pt_float_max"],
        text="""
PT_DEVICE float pt_float_max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
""",
    ),
    Helper(
        names=["pt_float_min"],
        text="""
PT_DEVICE float pt_float_min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
""",
    ),
    Helper(
        names=["pt_floor"],
        text="""
PT_DEVICE float pt_floor(float x) { return floorf(x); }
PT_DEVICE double pt_floor(double x) { return floor(x); }
""",
    ),
    Helper(
        names=["pt_rint"],
        text="""
PT_DEVICE float pt_rint(float x) { return rintf(x); }
PT_DEVICE double pt_rint(double x) { return rint(x); }
""",
    ),
    Helper(
        names=["pt_sqrt"],
        text="""
PT_DEVICE float pt_sqrt(float x) { return sqrtf(x); }
PT_DEVICE double pt_sqrt(double x) { return sqrt(x); }
""",
    ),
    Helper(
        names=["pt_fmax"],
        text="""
PT_DEVICE float pt_fmax(float a, float b) { return fmaxf(a, b); }
""",
    ),
    Helper(
        names=["pt_fma"],
        text="""
PT_DEVICE float pt_fma(float a, float b, float c) { return fmaf(a, b, c); }
PT_DEVICE double pt_fma(double a, double b, double c) { return fma(a, b, c); }
""",
    ),
    Helper(
        names=["pt_exp2"],
        text="""
PT_DEVICE float pt_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
""",
    ),
    Helper(
        names=["pt_log2"],
        text="""
PT_DEVICE float pt_log2(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
""",
    ),
    Helper(
        names=["pt_reciprocal"],
        text="""
PT_DEVICE float pt_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
""",
    ),
    Helper(
        names=["pt_chunk"],
        text="""
// What one instruction moves.
template <int BYTES> struct alignas(BYTES) pt_chunk { unsigned word[BYTES / 4]; };
template <> struct pt_chunk<2> { unsigned short word[1]; };
template <> struct pt_chunk<1> { unsigned char word[1]; };
""",
    ),
    Helper(
        names=["pt_read_global"],
        needs=["pt_chunk"],
        text="""
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_read_global(const char* from) { return *(const pt_chunk<BYTES>*)from; }
""",
    ),
    Helper(
        names=["pt_load_global_once"],
        needs=["pt_chunk"],
        text="""
// For data that is read once, which the caches should evict first.
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_global_once(const char* tensor, long long offset, bool inside = true) {
  const char* from = tensor + offset;
  pt_chunk<BYTES> chunk = {};
  if (inside) {
    if constexpr (BYTES == 16) { const uint4 read = __ldcs((const uint4*)from); chunk = {read.x, read.y, read.z, read.w}; }
    if constexpr (BYTES == 8) { const uint2 read = __ldcs((const uint2*)from); chunk = {read.x, read.y}; }
    if constexpr (BYTES <= 4) chunk.word[0] = __ldcs((decltype(+chunk.word))from);
  }
  return chunk;
}
""",
    ),
    Helper(
        names=["pt_store_global_once"],
        needs=["pt_chunk"],
        text="""
// For data that will not be read soon, which the caches should evict first.
template <int BYTES> PT_DEVICE void pt_store_global_once(pt_chunk<BYTES> chunk, char* tensor, long long offset, bool inside = true) {
  char* to = tensor + offset;
  if (inside) {
    if constexpr (BYTES == 16) __stcs((uint4*)to, uint4{chunk.word[0], chunk.word[1], chunk.word[2], chunk.word[3]});
    if constexpr (BYTES == 8) __stcs((uint2*)to, uint2{chunk.word[0], chunk.word[1]});
    if constexpr (BYTES <= 4) __stcs((decltype(+chunk.word))to, chunk.word[0]);
  }
}
""",
    ),
    Helper(
        names=["pt_write_global"],
        needs=["pt_chunk"],
        text="""
template <int BYTES> PT_DEVICE void pt_write_global(char* to, pt_chunk<BYTES> chunk) { *(pt_chunk<BYTES>*)to = chunk; }
""",
    ),
    Helper(
        names=["pt_compare_and_swap"],
        text="""
PT_DEVICE unsigned pt_compare_and_swap(unsigned* word, unsigned expected, unsigned wanted) { return atomicCAS(word, expected, wanted); }
""",
    ),
    Helper(
        names=["pt_fetch_add"],
        text="""
template <class T> PT_DEVICE void pt_fetch_add(T* address, T x) { atomicAdd(address, x); }
""",
    ),
    *map(_hardware_atomic, ("add", "max", "min", "exchange", "and", "or", "xor")),
    Helper(
        names=["pt_hardware_swap_if"],
        text="""
template <class T> PT_DEVICE T pt_hardware_swap_if(T* address, T expected, T wanted) { return atomicCAS(address, expected, wanted); }
""",
    ),
    _fences("block", "cta"),
    _fences("device", "gpu"),
    Helper(
        names=["pt_lds_pointer"],
        needs=["pt_address"],
        text="""
PT_DEVICE char* pt_lds_pointer(pt_address address) { return (char*)__cvta_shared_to_generic(address); }
""",
    ),
    Helper(
        names=["pt_read_lane"],
        text="""
PT_DEVICE unsigned pt_read_lane(unsigned bits, int lane) { return __shfl_sync(~0u, bits, lane); }
""",
    ),
    Helper(
        names=["pt_load_lds"],
        needs=["pt_address", "pt_chunk", "pt_load_global"],
        text="""
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_lds(pt_address from, bool inside = true) {
  return pt_load_global<BYTES>((const char*)__cvta_shared_to_generic(from), 0, inside);
}
""",
    ),
    Helper(
        names=["pt_store_lds"],
        needs=["pt_address", "pt_chunk", "pt_store_global"],
        text="""
template <int BYTES> PT_DEVICE void pt_store_lds(pt_chunk<BYTES> chunk, pt_address to, bool inside = true) {
  pt_store_global(chunk, (char*)__cvta_shared_to_generic(to), 0, inside);
}
""",
    ),
    *_matrix_moves("matrix", ""),
    *_matrix_moves("transposed_matrix", ".trans"),
    Helper(
        names=["pt_async_copy"],
        needs=["pt_address"],
        text="""
template <int BYTES> PT_DEVICE void pt_async_copy(pt_address to, const char* tensor, long long offset, bool inside = true) {
  const char* from = tensor + offset;  // of which no byte is read, unless it is inside
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(inside * 16) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" :: "r"(to), "l"(from), "r"(inside * BYTES), "n"(BYTES) : "memory");
}
""",
    ),
    Helper(
        names=["pt_copy_commit", "pt_copy_wait"],
        text="""
PT_DEVICE void pt_copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> PT_DEVICE void pt_copy_wait() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
""",
    ),
    Helper(
        names=["pt_bulk_commit", "pt_bulk_wait"],
        text="""
PT_DEVICE void pt_bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int PENDING> PT_DEVICE void pt_bulk_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory"); }
""",
    ),
    Helper(
        names=["pt_wgmma_commit", "pt_wgmma_wait"],
        text="""
PT_DEVICE void pt_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> PT_DEVICE void pt_wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }
""",
    ),
    Helper(
        names=["pt_wgmma_fence"],
        text="""
PT_DEVICE void pt_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
""",
    ),
    Helper(
        names=["pt_proxy_fence"],
        text="""
PT_DEVICE void pt_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
""",
    ),
    Helper(
        names=["pt_pin"],
        text="""
// Emits nothing; it keeps the compiler from moving a use of an accumulator across a wait.
PT_DEVICE void pt_pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
PT_DEVICE void pt_pin(int& x) { asm volatile("" : "+r"(x) :: "memory"); }
""",
    ),
    Helper(
        names=["pt_refresh"],
        needs=["pt_bits", "pt_float"],
        text="""
// Changes nothing, as every lane is active. Without it, ptxas may overwrite a wgmma's operand that a loop still needs.
template <int COUNT> PT_DEVICE void pt_refresh(unsigned (&words)[COUNT]) {
  const unsigned ones = __activemask();
  for (unsigned& word : words) word &= ones;
}
template <int COUNT> PT_DEVICE void pt_refresh(float (&words)[COUNT]) {
  const unsigned ones = __activemask();
  for (float& word : words) word = pt_float(pt_bits(word) & ones);
}
""",
    ),
    Helper(
        names=["pt_descriptor"],
        needs=["pt_address"],
        text="""
// A wgmma operand that starts `units` x 16 bytes into LDS. LEADING and STRIDE are bytes.
template <unsigned LEADING, unsigned STRIDE, unsigned SWIZZLE> PT_DEVICE unsigned long long pt_descriptor(pt_address lds, int units) {
  return (unsigned long long)(SWIZZLE << 30 | STRIDE / 16) << 32 | ((LEADING / 16 << 16) + (lds & 0x3ffff) / 16 + units);
}
""",
    ),
    Helper(
        names=["pt_tensor_map"],
        text="""
struct alignas(64) pt_tensor_map { unsigned long long opaque[16]; };
""",
    ),
    Helper(
        names=["pt_warp_sync"],
        text="""
PT_DEVICE void pt_warp_sync() { __syncwarp(); }
""",
    ),
    Helper(
        names=["pt_block_sync"],
        text="""
PT_DEVICE void pt_block_sync() { __syncthreads(); }
""",
    ),
    Helper(
        names=["pt_staggered_sync"],
        text="""
// Unlike __syncthreads, this lets warps meet at different places in the code.
PT_DEVICE void pt_staggered_sync() { asm volatile("barrier.sync 0;" ::: "memory"); }
""",
    ),
    Helper(
        names=["pt_team_sync"],
        text="""
PT_DEVICE void pt_team_sync(int barrier, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }
""",
    ),
    Helper(
        names=["pt_cluster_sync"],
        text="""
PT_DEVICE void pt_cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
""",
    ),
    Helper(
        names=["pt_trade_in_quads"],
        needs=["pt_each", "pt_shuffle"],
        text="""
// Two transposes of 4 words by 4 lanes. Each exchanges one bit of the word's number with that of the lane's, twice.
PT_DEVICE void pt_trade_in_quads(unsigned* to, const unsigned* from, int run, int lane) {
  to += 8 * run;
  pt_each(w, 8) to[w] = from[8 * run + 2 * (w % 4) + w / 4];
  pt_each(level, 2) pt_each(w, 8) {
    const int bit = 1 << level;
    if (w & bit) continue;
    const bool is_upper = lane & bit;
    const unsigned got = pt_shuffle(is_upper ? to[w] : to[w + bit], lane ^ bit);
    to[w] = is_upper ? got : to[w];
    to[w + bit] = is_upper ? to[w + bit] : got;
  }
}
""",
    ),
    Helper(
        names=["pt_barrier_init"],
        needs=["pt_address"],
        text="""
PT_DEVICE void pt_barrier_init(pt_address barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}
""",
    ),
    Helper(
        names=["pt_barrier_retire"],
        needs=["pt_address"],
        text="""
PT_DEVICE void pt_barrier_retire(pt_address barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}
""",
    ),
    Helper(
        names=["pt_arrive"],
        needs=["pt_address"],
        text="""
PT_DEVICE void pt_arrive(pt_address barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory"); }
""",
    ),
    Helper(
        names=["pt_arrive_expecting"],
        needs=["pt_address"],
        text="""
PT_DEVICE void pt_arrive_expecting(pt_address barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}
""",
    ),
    Helper(
        names=["pt_arrive_in_block"],
        needs=["pt_address"],
        text="""
// Saying .release.cluster here would cost a third of a GEMM's speed.
PT_DEVICE void pt_arrive_in_block(pt_address barrier, int rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               :: "r"(barrier), "r"(rank) : "memory");
}
""",
    ),
    Helper(
        names=["pt_wait_phase"],
        needs=["pt_address"],
        text="""
// No time limit: a trap in this loop makes ptxas 13.0 ignore setmaxnreg, and spill.
PT_DEVICE void pt_wait_phase(pt_address barrier, int parity) {
  unsigned done;
  do asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                  : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  while (!done);
}
""",
    ),
]

_FLOAT8_FORMATS = {"e4m3": "3, 7, 0x7e", "e5m2": "2, 15, 0x7b"}
# From sm_89 on, these follow the general templates of the same names. They round and saturate alike.
FLOAT8_INSTRUCTIONS = {
    "pt_from_float8": "".join(
        f"""
template <> PT_DEVICE float pt_from_float8<{parameters}, false>(unsigned bits) {{
  float x;
  asm("{{ .reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.{name}x2 pair, %1; mov.b32 {{low, high}}, pair; cvt.f32.f16 %0, low; }}"
      : "=f"(x) : "h"((unsigned short)bits));
  return x;
}}
"""
        for name, parameters in _FLOAT8_FORMATS.items()
    ),
    "pt_to_float8": "".join(
        f"""
template <> PT_DEVICE unsigned pt_to_float8<{parameters}, false>(float x) {{
  unsigned short pair;
  asm("cvt.rn.satfinite.{name}x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  return pair;
}}
"""
        for name, parameters in _FLOAT8_FORMATS.items()
    ),
}
