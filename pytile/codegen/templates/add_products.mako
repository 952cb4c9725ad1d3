PT_DEVICE void ${name}(float* total, const float* a, const float* b) {
  typedef ${run_type} __attribute__((may_alias, aligned(4))) run;
  run& sum = *(run*)total;
  sum += *(const run*)a * *(const run*)b;
#ifdef __AMDGCN__
  asm volatile("" : "+v"(sum));  // or the compiler would put it off, and keep the operands in registers until then
#endif
}
