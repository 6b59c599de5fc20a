"""A threaded SIMD kernel in C++, for CPU tensors."""
