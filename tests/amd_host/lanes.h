// AMD's exchanges between lanes, and RDNA4's transposed loads, written from their documents.
#pragma once
#include "targets.h"

namespace host {

constexpr int RDNA = gfx1100 | gfx1201;

static inline int own_lane() { return thread_id() % (running_target() & CDNA ? 64 : 32); }
static inline unsigned from_lane(int lane, unsigned value) { return permute(4 * lane, value); }

// The lane that a DPP control reads. A row has 16 lanes.
static inline int dpp_source(int control, int lane) {
  const int row = lane / 16 * 16, place = lane % 16;
  if (control <= 0xff) return lane / 4 * 4 + (control >> 2 * (lane % 4) & 3);  // quad_perm
  if (control >= 0x121 && control <= 0x12f) return row + (place + 16 - control % 16) % 16;  // row_ror
  if (control == 0x141) return lane / 8 * 8 + 7 - lane % 8;  // row_half_mirror
  if (control / 16 != 0x16) fail("the DPP control %#x is not modelled", control);
  require(RDNA, "row_xmask");
  return row + (place ^ control % 16);
}

// Trades the odd groups of `first` for the even groups of `second`.
static inline V<unsigned, 2> swap_groups(int size, unsigned first, unsigned second, bool has_modifiers) {
  require(gfx950, "v_permlane_swap");
  if (has_modifiers) fail("the modifiers of v_permlane_swap are not modelled");
  const int lane = own_lane();
  const bool is_odd = lane / size % 2;
  const unsigned traded = from_lane(is_odd ? lane - size : lane + size, is_odd ? first : second);
  return is_odd ? V<unsigned, 2>{traded, second} : V<unsigned, 2>{first, traded};
}

// Every lane names eight elements. A lane gets one of those of each of eight lanes, which `namer` finds for a row.
template <class Element, class Namer> V<Element, 8> load_column(const void* own, Namer namer) {
  require(gfx1201, "global_load_tr");
  if ((unsigned long)own % (8 * sizeof(Element))) fail("a transposed load is misaligned");
  const int lane = own_lane();
  V<Element, 8> column;
  for (int row = 0; row < 8; ++row) {
    const int source = namer(lane, row);
    const unsigned long low = from_lane(source, (unsigned long)own), high = from_lane(source, (unsigned long)own >> 32);
    if (!(low | high)) fail("lane %d does not reach a transposed load", source);
    column[row] = ((const Element*)(high << 32 | low))[lane % 8];
  }
  return column;
}

}  // namespace host

static inline int __builtin_amdgcn_update_dpp(int old, int value, int control, int rows, int banks, bool zeros_when_out) {
  if (rows != 15 || banks != 15 || !zeros_when_out) host::fail("DPP's masks are not modelled");
  return host::from_lane(host::dpp_source(control, host::own_lane()), value);
}

// Within 32 lanes: five bits each to and, to or and to xor with the lane's number.
static inline int __builtin_amdgcn_ds_swizzle(int value, int pattern) {
  if (pattern >> 15) host::fail("this mode of ds_swizzle is not modelled");
  const int lane = host::own_lane();
  return host::from_lane(lane / 32 * 32 + (((lane & pattern & 31) | (pattern >> 5 & 31)) ^ pattern >> 10), value);
}

// Each lane reads the other row, at the place that its nibble of the two selectors names.
static inline unsigned __builtin_amdgcn_permlanex16(unsigned old, unsigned value, unsigned low, unsigned high, bool, bool) {
  host::require(host::RDNA, "v_permlanex16_b32");
  const int lane = host::own_lane(), place = (lane % 16 < 8 ? low : high) >> 4 * (lane % 8) & 15;
  return host::from_lane((lane < 16 ? 16 : 0) + place, value);
}

#define __builtin_amdgcn_permlane16_swap(first, second, fi, bc) host::swap_groups(16, first, second, fi || bc)
#define __builtin_amdgcn_permlane32_swap(first, second, fi, bc) host::swap_groups(32, first, second, fi || bc)

static inline host::short8 __builtin_amdgcn_global_load_tr_b128_v8i16(const void* own) {
  return host::load_column<short>(own, [](int lane, int row) { return lane / 8 * 8 + row; });
}

// Rows 0 to 3 come from the first eight of 16 lanes. Of any eight, the first four name the left half.
static inline host::int2 __builtin_amdgcn_global_load_tr_b64_v2i32(const void* own) {
  const auto namer = [](int lane, int row) { return lane / 16 * 16 + row / 4 * 8 + lane % 16 / 8 * 4 + row % 4; };
  return __builtin_bit_cast(host::int2, host::load_column<char>(own, namer));
}
