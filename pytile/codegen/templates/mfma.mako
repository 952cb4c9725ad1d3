PT_DEVICE void ${name}(${total}* c, const ${part}* a, const ${part}* b) {
% if elements > 1:
  using operand = pt_vector<${instruction.operand_type}, ${elements}>;
% else:
  using operand = ${instruction.operand_type};
% endif
  // As one vector, the sum stays in its place in the registers from step to step.
  typedef pt_vector<${total}, ${instruction.c.slots}> __attribute__((may_alias, aligned(4))) sums;
  sums& sum = *(sums*)c;
% if instruction.operand_type == "long":
  // Word by word. Otherwise LLVM 19 reads the first half of each 16 bytes from LDS a second time, and waits for it.
  const pt_vector<unsigned, 2> of_a = {a[0], a[1]}, of_b = {b[0], b[1]};
  sum = __builtin_amdgcn_${instruction.name}(__builtin_bit_cast(operand, of_a), __builtin_bit_cast(operand, of_b), sum, 0, 0, 0);
% else:
  sum = __builtin_amdgcn_${instruction.name}(pt_read<operand>(a), pt_read<operand>(b), sum, 0, 0, 0);
% endif
}
