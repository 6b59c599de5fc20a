"""For tests only: runs vLLM's ordinary wheel, which is built for CUDA, on a CPU. See `cpu.py`."""


def platform():
    """vLLM's entry point. It runs while vLLM is being imported, so it only names the class."""
    return "vllm_cpu_shim.cpu.Platform"
