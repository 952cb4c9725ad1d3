PT_DEVICE void ${name}(pt_address from, const pt_tensor_map& map, ${", ".join(f"int x{i}" for i in range(rank))}) {
  asm volatile("${instruction}.bulk_group [%1, {${", ".join(f"%{2 + i}" for i in range(rank))}}], [%0];"
               :: "r"(from), "l"(&map), ${", ".join(f'"r"(x{i})' for i in range(rank))} : "memory");
}
