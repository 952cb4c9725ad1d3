// gfx950's transposed reads of LDS, from the lane encodings of Composable Kernel's `DefaultTranspose`.
#pragma once

namespace host {

// Each lane reads 8 bytes. Within 16 lanes those are a matrix of 16 columns, by rows, and lane c keeps column c.
template <class Element, int N> V<Element, N> read_column(const void* own) {
  if ((unsigned long)own % 8) fail("a transposed read of LDS is misaligned");
  int words[2];
  __builtin_memcpy(words, own, 8);
  const int lane = thread_id() % 64;
  V<Element, N> column;
  for (int row = 0; row < N; ++row) {
    const int place = 16 * row + lane % 16, holder = lane / 16 * 16 + place / N;
    const int theirs[2] = {permute(4 * holder, words[0]), permute(4 * holder, words[1])};
    Element elements[N];
    __builtin_memcpy(elements, theirs, 8);
    column[row] = elements[place % N];
  }
  return column;
}

}  // namespace host

static inline host::short4 __builtin_amdgcn_ds_read_tr16_b64_v4i16(const void* own) { return host::read_column<short, 4>(own); }
static inline host::int2 __builtin_amdgcn_ds_read_tr8_b64_v2i32(const void* own) {
  return __builtin_bit_cast(host::int2, host::read_column<char, 8>(own));
}
