<%def name="mfma(name, instruction, total, part, counts, elements, signed)">
PT_DEVICE void ${name}(${total}* c, const ${part}* a, const ${part}* b) {
  using operand = ${f"pt_vector<{instruction.operand_type}, {elements}>" if elements > 1 else instruction.operand_type};
  // As one vector, the sum stays in its place in the registers from step to step.
  typedef pt_vector<${total}, ${counts[0]}> __attribute__((may_alias, aligned(4))) sums;
  sums& sum = *(sums*)c;
  sum = __builtin_amdgcn_${instruction.name}(pt_read<operand>(a), pt_read<operand>(b), sum, 0, 0, 0);
}
</%def>

<%def name="wmma(name, instruction, total, part, counts, elements, signed)">
PT_DEVICE void ${name}(${total}* c, const ${part}* a, const ${part}* b) {
  using operand = pt_vector<${instruction.operand_type}, ${elements}>;
  // As one vector, the sum stays in its place in the registers from step to step.
  typedef pt_vector<${total}, ${counts[0]}> __attribute__((may_alias, aligned(4))) sums;
  sums& sum = *(sums*)c;
% if signed:
  sum = __builtin_amdgcn_${instruction.name}(true, pt_read<operand>(a), true, pt_read<operand>(b), sum, false);
% else:
  sum = __builtin_amdgcn_${instruction.name}(pt_read<operand>(a), pt_read<operand>(b), sum);
% endif
}
</%def>

<%def name="fma(name, instruction, total, part, counts, elements, signed)">
PT_DEVICE void ${name}(float* c, const float* a, const float* b) {
  pt_each(k, 4) pt_each(m, 2) pt_each(n, 4) c[4 * m + n] += a[4 * m + k] * b[4 * n + k];
}
</%def>

<%def name="mma(name, instruction, total, part, counts, elements, signed)">
PT_DEVICE void ${name}(${total}* c, const unsigned* a, const unsigned* b) {
  asm("${instruction.name} {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : ${", ".join(f'"+{"r" if signed else "f"}"(c[{i}])' for i in range(4))}
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
</%def>

<%def name="wgmma(name, shape, count, total, types, in_registers, extras)">
<%
    a = "{%s}" % ", ".join(f"%{count + 2 + i}" for i in range(4)) if in_registers else f"%{count + 2}"
    rows = [range(first, min(first + 8, count)) for first in range(0, count, 8)]
%>\
PT_DEVICE void ${name}(${total}* c, ${"const unsigned*" if in_registers else "unsigned long long"} a, unsigned long long b, int accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %${count}, 0; wgmma.mma_async.sync.aligned.${shape}.${types} {"
% for row in rows:
               "${", ".join(f"%{i}" for i in row)}${"" if loop.last else ", "}"
% endfor
               "}, ${a}, %${count + 1}, ${", ".join(map(str, ["p", *extras]))}; }"
% for row in rows:
               ${":" if loop.first else ","} ${", ".join(f'"+{"f" if total == "float" else "r"}"(c[{i}])' for i in row)}
% endfor
               : "r"(accumulate), "l"(b), ${", ".join(f'"r"(a[{i}])' for i in range(4)) if in_registers else '"l"(a)'});
}
</%def>

<%def name="bulk_load(name, rank, taps, blocks, streaming)">
<% operands = [f"%{4 + i}" for i in range(rank + taps)] %>\
PT_DEVICE void ${name}(pt_address to, const pt_tensor_map& map, ${"".join(f"int x{i}, " for i in range(rank))}${"".join(f"unsigned short tap{i}, " for i in range(taps))}pt_address barrier) {
  asm volatile("{"
% if streaming:
               ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
% endif
               "cp.async.bulk.tensor.${rank}d.shared::cluster.global${".im2col" * bool(taps)}.mbarrier::complete_tx::bytes"
               "${".multicast::cluster" * (blocks > 1)}${".L2::cache_hint" * streaming} [%0], [%1, {${", ".join(operands[:rank])}}], [%2]"
               "${", {%s}" % ", ".join(operands[rank:]) if taps else ""}${", %3" * (blocks > 1)}${", policy" * streaming}; }"
               :: "r"(to), "l"(&map), "r"(barrier), "h"((unsigned short)${2**blocks - 1})${"".join(f', "r"(x{i})' for i in range(rank))}${"".join(f', "h"(tap{i})' for i in range(taps))} : "memory");
}
</%def>

<%def name="bulk_store(name, rank)">
PT_DEVICE void ${name}(pt_address from, const pt_tensor_map& map${"".join(f", int x{i}" for i in range(rank))}) {
  asm volatile("cp.async.bulk.tensor.${rank}d.global.shared::cta.bulk_group [%1, {${", ".join(f"%{2 + i}" for i in range(rank))}}], [%0];"
               :: "r"(from), "l"(&map)${"".join(f', "r"(x{i})' for i in range(rank))} : "memory");
}
</%def>
