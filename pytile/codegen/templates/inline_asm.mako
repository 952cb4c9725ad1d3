PT_DEVICE ${result.type} ${name}(${", ".join(f"{x.type} x{at}" for at, x in enumerate(operands, 1))}) {
  ${result.type} result;
  asm(${text}
      : "=&${result.constraint}"(result) : ${", ".join(f'"{x.constraint}"(x{at})' for at, x in enumerate(operands, 1))});
  return result;
}
