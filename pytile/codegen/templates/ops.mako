<%def name="kernel(name, launch, threads, waves_per_simd, amd, lanes, parameters, buffers, body)">
% if amd:
extern "C" PT_KERNEL(${threads}, ${waves_per_simd})
% elif launch.cluster > 1:
extern "C" __global__ __launch_bounds__(${threads}, ${launch.blocks_per_cu}) __cluster_dims__(${launch.cluster}, 1, 1)
% else:
extern "C" __global__ __launch_bounds__(${threads}, ${launch.blocks_per_cu})
% endif
void ${name}(
    ${",\n    ".join(parameters)}) {
  const int lane = pt_thread_id() & ${lanes - 1}, warp = pt_uniform(pt_thread_id() / ${lanes});
  const int block_x = pt_block_x(), block_y = pt_block_y(), block_z = pt_block_z();
  const pt_address lds = pt_lds();  // ${launch.lds_bytes} bytes
% for buffer, buffer_name in buffers:
  const pt_address ${buffer_name} = lds + ${buffer.start};  // ${" x ".join(map(str, buffer.shape))} of ${buffer.dtype.name}
% endfor
% if launch.starts_early:
  asm volatile("griddepcontrol.wait;" ::: "memory");  // for the launch before to end
% endif
% if launch.lets_next_start:
  asm volatile("griddepcontrol.launch_dependents;");
% endif
${body}
}
</%def>

<%def name="each(count, lines)">
% if len(lines) == 1:
pt_each(i, ${count}) ${lines[0]}
% else:
pt_each(i, ${count}) {
% for line in lines:
  ${line}
% endfor
}
% endif
</%def>

<%def name="loop(kind, counter, start, test, step, body)">
#pragma unroll 1
for (${kind} ${counter} = ${start}; ${test}; ${counter} += ${step}) {
${body}
}
</%def>

<%def name="branches(cases)">
% for test, body in cases:
${"" if loop.first else "} else "}${f"if ({test}) " if test else ""}{
${body}
% endfor
}
</%def>

<%def name="role(op, label, outer, warp, copy, direction, body)">
  // The role "${label}".
% if direction:
  asm volatile("setmaxnreg.${direction}.sync.aligned.u32 ${op.registers};");
% endif
  const int ${copy} = pt_div(${outer} - ${op.first}, ${op.warps}), ${warp} = pt_mod(${outer} - ${op.first}, ${op.warps});
${body}
</%def>
