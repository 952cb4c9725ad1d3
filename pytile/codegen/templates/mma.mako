<%
    kind = "f" if total == "float" else "r"
    words = ["a[0]", "a[1]", "a[2]", "a[3]", "b[0]", "b[1]"]
    if part == "float":
        words = [f"pt_bits({word})" for word in words]
%>\
PT_DEVICE void ${name}(${total}* c, const ${part}* a, const ${part}* b) {
  asm("${instruction.name} {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+${kind}"(c[0]), "+${kind}"(c[1]), "+${kind}"(c[2]), "+${kind}"(c[3])
      : ${", ".join(f'"r"({word})' for word in words)});
}
