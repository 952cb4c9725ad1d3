${"\n".join(contract)}
% if target.vendor == "amd":
extern "C" PT_KERNEL(${threads}, ${waves_per_simd})
% elif launch.cluster > 1:
extern "C" __global__ __launch_bounds__(${threads}, ${launch.blocks_per_cu}) __cluster_dims__${launch.cluster_shape}
% else:
extern "C" __global__ __launch_bounds__(${threads}, ${launch.blocks_per_cu})
% endif
void ${name}(
    ${",\n    ".join(parameters)}) {
  const int lane = pt_thread_id() & ${target.warp_size - 1}, warp = pt_uniform(pt_thread_id() / ${target.warp_size});
  const int block_x = pt_block_x(), block_y = pt_block_y(), block_z = pt_block_z();
  const pt_address lds = pt_lds();  // ${launch.lds_bytes} bytes
${body}
}
