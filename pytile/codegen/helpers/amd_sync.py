"""AMD's C++ helpers for waits, barriers, fences and the hints to its scheduler."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper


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


HELPERS = [
    _fences("block", "workgroup"),
    _fences("device", "agent"),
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
        names=["pt_s_setprio"],
        text="""
#define pt_s_setprio __builtin_amdgcn_s_setprio
""",
    ),
]
