% if is_scaled:
PT_DEVICE void ${name}(float* c, const unsigned* a, const unsigned* b, int a_exponent, int b_exponent) {
  // LLVM takes a constant 0 for "no scale", and the hardware takes other constants for the bits of a float.
  if (__builtin_constant_p(a_exponent)) asm("" : "+v"(a_exponent));
  if (__builtin_constant_p(b_exponent)) asm("" : "+v"(b_exponent));
% else:
// With constants of 0 for both scales, LLVM picks the form of the instruction that has none.
PT_DEVICE void ${name}(float* c, const unsigned* a, const unsigned* b) {
% endif
  pt_vector<int, 8> first = {}, second = {};
  __builtin_memcpy(&first, a, ${operand_bytes[0]});
  __builtin_memcpy(&second, b, ${operand_bytes[1]});
  typedef pt_vector<float, ${instruction.c.slots}> __attribute__((may_alias, aligned(4))) sums;
  sums& sum = *(sums*)c;
  sum = __builtin_amdgcn_${instruction.name}(first, second, sum, ${formats[0]}, ${formats[1]}, ${"0, a_exponent, 0, b_exponent" if is_scaled else "0, 0, 0, 0"});
}
