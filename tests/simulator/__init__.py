"""Runs the compiled PTX of Triton kernels on a CPU, and checks each access.

    with Device(90).active():
        kernel[grid](cpu_tensor, ...)  # raises KernelError, with the source line and the instruction

docs/internals/kernel-checks.md says what it checks, and what it does not model.

    device.py           stands in for Triton's driver
    launch.py           one launch: its arguments, the memory that it may touch, and its messages
    decode.py           turns PTX text into a table of instructions
    library.py          builds the C++ part
    native/numbers.h    types, rounding, and what one thread computes: most new instructions go here
    native/memory.h     bounds, and each byte's history
    native/machine.cpp  warps, divergence, barriers, copies and matrix instructions
"""
