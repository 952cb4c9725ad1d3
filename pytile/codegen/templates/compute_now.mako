// It emits nothing. The compiler has to have the value by here, and knows nothing of it afterwards.
PT_DEVICE void ${name}(float* x) {
  typedef ${run_type} __attribute__((may_alias, aligned(4))) run;
#ifdef __AMDGCN__
  asm volatile("" : "+v"(*(run*)x));
#endif
}
