"""The C++ helpers for tiles, loads, stores and atomics that both vendors share."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper


def _narrow_atomics(dtype: str) -> list[Helper]:
    """The add and the max of a 16-bit float."""
    add = Helper(
        names=[f"pt_atomic_add_{dtype}"],
        needs=["pt_atomic_update", f"pt_from_{dtype}", f"pt_pack_{dtype}"],
        text=f"""
PT_DEVICE void pt_atomic_add_{dtype}(unsigned bits, char* tensor, long long offset, bool inside = true) {{
  const float x = pt_from_{dtype}(bits);
  if (inside) pt_atomic_update<2>(tensor + offset, [=](unsigned old) {{ return pt_pack_{dtype}(pt_from_{dtype}(old) + x, 0); }});
}}
""",
    )
    maximum = Helper(
        names=[f"pt_atomic_max_{dtype}"],
        needs=["pt_atomic_update", f"pt_from_{dtype}", "pt_max", f"pt_pack_{dtype}"],
        text=f"""
PT_DEVICE void pt_atomic_max_{dtype}(unsigned bits, char* tensor, long long offset, bool inside = true) {{
  const float x = pt_from_{dtype}(bits);
  if (inside) pt_atomic_update<2>(tensor + offset, [=](unsigned old) {{ return pt_pack_{dtype}(pt_max(pt_from_{dtype}(old), x), 0); }});
}}
""",
    )
    return [add, maximum]


HELPERS = [
    Helper(
        names=["pt_get"],
        text="""
// Elements narrower than a word lie several to a word of their tile.
template <int BYTES> PT_DEVICE unsigned pt_get(const unsigned* tile, int i) {
  return tile[i * BYTES / 4] >> i * BYTES % 4 * 8 & ((1u << 8 * BYTES) - 1);
}
""",
    ),
    Helper(
        names=["pt_set"],
        text="""
template <int BYTES> PT_DEVICE void pt_set(unsigned* tile, int i, unsigned bits) {
  const unsigned shift = i * BYTES % 4 * 8, mask = ((1u << 8 * BYTES) - 1) << shift;
  tile[i * BYTES / 4] = (tile[i * BYTES / 4] & ~mask) | (bits << shift & mask);
}
""",
    ),
    Helper(
        names=["pt_word"],
        needs=["pt_bits", "pt_bits64"],
        text="""
PT_DEVICE unsigned pt_word(const unsigned* tile, int w) { return tile[w]; }
PT_DEVICE unsigned pt_word(const int* tile, int w) { return tile[w]; }
PT_DEVICE unsigned pt_word(const float* tile, int w) { return pt_bits(tile[w]); }
PT_DEVICE unsigned pt_word(const double* tile, int w) { return pt_bits64(tile[w / 2]) >> w % 2 * 32; }
""",
    ),
    Helper(
        names=["pt_set_word"],
        needs=["pt_bits64", "pt_double", "pt_float"],
        text="""
PT_DEVICE void pt_set_word(unsigned* tile, int w, unsigned bits) { tile[w] = bits; }
PT_DEVICE void pt_set_word(int* tile, int w, unsigned bits) { tile[w] = bits; }
PT_DEVICE void pt_set_word(float* tile, int w, unsigned bits) { tile[w] = pt_float(bits); }
PT_DEVICE void pt_set_word(double* tile, int w, unsigned long long bits) {  // the low word comes first
  tile[w / 2] = pt_double(w % 2 ? pt_bits64(tile[w / 2]) | bits << 32 : bits);
}
""",
    ),
    Helper(
        names=["pt_put"],
        needs=["pt_chunk", "pt_each", "pt_set", "pt_set_word"],
        text="""
// Makes a chunk the tile's i-th run of BYTES.
template <int BYTES, class T> PT_DEVICE void pt_put(T* tile, int i, pt_chunk<BYTES> chunk) {
  if constexpr (BYTES < 4) pt_set<BYTES>(tile, i, chunk.word[0]);
  else pt_each(w, BYTES / 4) pt_set_word(tile, i * (BYTES / 4) + w, chunk.word[w]);
}
""",
    ),
    Helper(
        names=["pt_take"],
        needs=["pt_chunk", "pt_each", "pt_get", "pt_word"],
        text="""
template <int BYTES, class T> PT_DEVICE pt_chunk<BYTES> pt_take(const T* tile, int i) {
  pt_chunk<BYTES> chunk;
  if constexpr (BYTES < 4) chunk.word[0] = pt_get<BYTES>(tile, i);
  else pt_each(w, BYTES / 4) chunk.word[w] = pt_word(tile, i * (BYTES / 4) + w);
  return chunk;
}
""",
    ),
    Helper(
        names=["pt_load_global"],
        needs=["pt_chunk", "pt_read_global"],
        text="""
template <int BYTES> PT_DEVICE pt_chunk<BYTES> pt_load_global(const char* tensor, long long offset, bool inside = true) {
  pt_chunk<BYTES> chunk = {};
  if (inside) chunk = pt_read_global<BYTES>(tensor + offset);
  return chunk;
}
""",
    ),
    Helper(
        names=["pt_store_global"],
        needs=["pt_chunk", "pt_write_global"],
        text="""
template <int BYTES> PT_DEVICE void pt_store_global(pt_chunk<BYTES> chunk, char* tensor, long long offset, bool inside = true) {
  if (inside) pt_write_global(tensor + offset, chunk);
}
""",
    ),
    Helper(
        names=["pt_atomic_update"],
        needs=["pt_compare_and_swap", "pt_get", "pt_set"],
        text="""
// Applies `change` to the BYTES at `address`, atomically.
template <int BYTES, class Change> PT_DEVICE void pt_atomic_update(char* address, Change change) {
  const int within = (unsigned long long)address & 3;
  unsigned* word = (unsigned*)(address - within);
  for (unsigned seen = *(volatile unsigned*)word;;) {
    unsigned wanted = seen;
    if constexpr (BYTES == 4) wanted = change(seen);
    else pt_set<BYTES>(&wanted, within / BYTES, change(pt_get<BYTES>(&seen, within / BYTES)));
    const unsigned found = wanted == seen ? seen : pt_compare_and_swap(word, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}
""",
    ),
    Helper(
        names=["pt_swap_until_done"],
        needs=["pt_hardware_swap_if"],
        text="""
// Applies `change` to the BYTES at `address`, atomically, and returns what they held. It always writes, as a release must.
template <int BYTES, class Word, class Change> PT_DEVICE Word pt_swap_until_done(char* address, Change change) {
  const int within = BYTES == sizeof(Word) ? 0 : (unsigned long long)address & 3, shift = 8 * within;
  const Word mask = Word(~0ULL >> (64 - 8 * BYTES)) << shift;
  for (Word seen = 0;;) {  // a guess, which the first swap corrects
    const Word old = (seen & mask) >> shift, wanted = (seen & ~mask) | (Word(change(old)) << shift & mask);
    const Word found = pt_hardware_swap_if((Word*)(address - within), seen, wanted);
    if (found == seen) return old;
    seen = found;
  }
}
""",
    ),
    Helper(
        names=["pt_atomic_add"],
        needs=["pt_fetch_add"],
        text="""
template <class T> PT_DEVICE void pt_atomic_add(T x, char* tensor, long long offset, bool inside = true) {
  if (inside) pt_fetch_add((T*)(tensor + offset), x);
}
""",
    ),
    Helper(
        names=["pt_atomic_max"],
        needs=["pt_atomic_update", "pt_max", "pt_set_word", "pt_word"],
        text="""
template <class T> PT_DEVICE void pt_atomic_max(T x, char* tensor, long long offset, bool inside = true) {
  if (inside) pt_atomic_update<4>(tensor + offset, [=](unsigned old) {
    T value;
    pt_set_word(&value, 0, old);
    value = pt_max(value, x);
    return pt_word(&value, 0);
  });
}
""",
    ),
    *_narrow_atomics("float16"),
    *_narrow_atomics("bfloat16"),
]

# AMD has exchanges of its own.
SHUFFLE = Helper(
    names=["pt_shuffle"],
    needs=["pt_each", "pt_read_lane", "pt_set_word", "pt_word"],
    text="""
template <class T> PT_DEVICE T pt_shuffle(T value, int from_lane) {
  T result;
  pt_each(w, int(sizeof(T) / 4)) pt_set_word(&result, w, pt_read_lane(pt_word(&value, w), from_lane));
  return result;
}
""",
)
