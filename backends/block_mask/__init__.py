"""A plan as a block-sparse mask, for kernels of other libraries. `attnspec.block_mask` makes one."""
