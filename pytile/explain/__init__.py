"""Why a kernel is as fast as it is, worked out from its program, a call's sizes and the compiler's report.

`sampling` follows the indices of a few blocks, `counting` counts what each op does there, and `survey` gathers the
counts. `timeline` times one block that has a compute unit to itself, and `timing` a whole launch. `findings`
times it again with each fault mended that `access_faults` and `launch_faults` see.
"""
