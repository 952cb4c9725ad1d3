"""AMD's C++ helpers that exchange values between the lanes of a wave, through LDS's crossbar only where they must."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper
from pytile.targets import Target

# For each exchange, what gives the partner's `bits`. A row has 16 lanes.
_WITHIN_ROWS_BY_MASK = "pt_dpp<0x160 + XOR>(bits);  // row_xmask"
_WITHIN_ROWS_BY_PATTERNS = (
    "XOR == 4 ? pt_dpp<0x1b>(pt_dpp<0x141>(bits))  // mirrors of 8 and of 4\n"
    "                                   : pt_dpp<XOR == 1 ? 0xb1 : XOR == 2 ? 0x4e : 0x128>(bits);  // in quads, or half a turn of the row"
)
_ACROSS_ROWS_BY_PERMLANE = "__builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, false, false);"
_ACROSS_ROWS_BY_SWAPS = (
    "pt_partners(XOR == 16 ? __builtin_amdgcn_permlane16_swap(bits, bits, false, false)\n"
    "                                          : __builtin_amdgcn_permlane32_swap(bits, bits, false, false), lane & XOR);"
)
_ACROSS_ROWS_BY_CROSSBAR = "XOR == 16 ? __builtin_amdgcn_ds_swizzle(bits, 16 << 10 | 31) : __builtin_amdgcn_ds_bpermute(4 * (lane ^ XOR), bits);"

_PARTNERS = Helper(
    names=["pt_partners"],
    text="""
// Of the two words that a swap gives, the other lane's. An index would take more instructions.
template <class T> PT_DEVICE unsigned pt_partners(T swapped, bool is_upper) { return is_upper ? swapped[0] : swapped[1]; }
""",
)


def helpers(target: Target) -> list[Helper]:
    if target.has("row_xmask"):
        within_rows, across_rows = _WITHIN_ROWS_BY_MASK, _ACROSS_ROWS_BY_PERMLANE
    else:
        within_rows = _WITHIN_ROWS_BY_PATTERNS
        across_rows = _ACROSS_ROWS_BY_SWAPS if target.has("lane_swaps") else _ACROSS_ROWS_BY_CROSSBAR
    word = Helper(
        names=["pt_dpp", "pt_exchange_word"],
        needs=["pt_partners"] if target.has("lane_swaps") else [],
        text=f"""
// The word of the lane whose number differs in the bit XOR. Within a row of 16, the next instruction can often fetch it itself.
template <int CONTROL> PT_DEVICE unsigned pt_dpp(int bits) {{ return __builtin_amdgcn_update_dpp(0, bits, CONTROL, 15, 15, true); }}
template <int XOR> PT_DEVICE unsigned pt_exchange_word(unsigned bits, int lane) {{
  if constexpr (XOR < 16) return {within_rows}
  unsigned theirs = {across_rows}
  PT_SETTLE(theirs);  // or LLVM may move a v_permlane into the branch that uses it, where the partner is inactive
  return theirs;
}}
""",
    )
    value = Helper(
        names=["pt_exchange"],
        needs=["pt_each", "pt_exchange_word", "pt_set_word", "pt_word"],
        text="""
template <int XOR, class T> PT_DEVICE T pt_exchange(T value, int lane) {
  static_assert((XOR & (XOR - 1)) == 0);
  T result;
  pt_each(w, int(sizeof(T) / 4)) pt_set_word(&result, w, pt_exchange_word<XOR>(pt_word(&value, w), lane));
  return result;
}
""",
    )
    return [_PARTNERS, word, value]
