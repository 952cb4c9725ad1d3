## The asm's operands are `count` sums, then `accumulate`, b and a.
<%
    kind = "f" if total == "float" else "r"
    rows = [range(first, min(first + 8, count)) for first in range(0, count, 8)]
    a = [f"pt_bits(a[{i}])" if part == "float" else f"a[{i}]" for i in range(4)]
%>\
% if a_in_registers:
PT_DEVICE void ${name}(${total}* c, const ${part}* a, unsigned long long b, int accumulate) {
% else:
PT_DEVICE void ${name}(${total}* c, unsigned long long a, unsigned long long b, int accumulate) {
% endif
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %${count}, 0; wgmma.mma_async.sync.aligned.${shape}.${types} {"
% for row in rows:
               "${", ".join(f"%{i}" for i in row)}${"" if loop.last else ", "}"
% endfor
% if a_in_registers:
               "}, {%${count + 2}, %${count + 3}, %${count + 4}, %${count + 5}}, %${count + 1}, ${", ".join(["p", *flags])}; }"
% else:
               "}, %${count + 2}, %${count + 1}, ${", ".join(["p", *flags])}; }"
% endif
% for row in rows:
               ${":" if loop.first else ","} ${", ".join(f'"+{kind}"(c[{i}])' for i in row)}
% endfor
% if a_in_registers:
               : "r"(accumulate), "l"(b), ${", ".join(f'"r"({word})' for word in a)});
% else:
               : "r"(accumulate), "l"(b), "l"(a));
% endif
}
