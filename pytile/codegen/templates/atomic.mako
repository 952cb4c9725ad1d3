PT_DEVICE ${type} ${name}(${type} x, char* tensor, long long offset, bool inside = true) {
  if (!inside) return 0;
% if changed:
  const auto change = [=](${word} old) { return ${changed}; };
  return ${from_word.format(f"pt_swap_until_done<{itemsize}, {word}>(tensor + offset, change)")};
% else:
  return ${from_word.format(f"pt_hardware_{function}(({word}*)(tensor + offset), {to_word.format('x')})")};
% endif
}
