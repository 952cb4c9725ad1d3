PT_DEVICE void ${name}(${total}* c, const ${part}* a, const ${part}* b) {
% if elements > 1:
  using operand = pt_vector<${instruction.operand_type}, ${elements}>;
% else:
  using operand = ${instruction.operand_type};
% endif
  // As one vector, the sum stays in its place in the registers from step to step.
  typedef pt_vector<${total}, ${instruction.c.slots}> __attribute__((may_alias, aligned(4))) sums;
  sums& sum = *(sums*)c;
  sum = __builtin_amdgcn_${instruction.name}(pt_read<operand>(a), pt_read<operand>(b), sum, 0, 0, 0);
}
