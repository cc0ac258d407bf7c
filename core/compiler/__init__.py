"""From a graph to machine code.

`fusion` picks the values to store, `lowering` writes a kernel for each, `merging` joins kernels,
`stages` groups them for threads and tiles the batch, `memory` places the buffers, and `cpu` renders it all.
`cuda` renders the same kernels for a GPU.
"""
