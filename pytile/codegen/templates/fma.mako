PT_DEVICE void ${name}(float* c, const float* a, const float* b) {
% if instruction.shape[2] == 1:
  pt_each(m, 4) pt_each(n, 4) c[4 * m + n] += a[m] * b[n];
% else:
  pt_each(k, 4) pt_each(m, 2) pt_each(n, 4) c[4 * m + n] += a[4 * m + k] * b[4 * n + k];
% endif
}
