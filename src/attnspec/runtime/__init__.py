"""What happens between a layer's call and a backend.

call.py and batch.py check the arguments into a `Call`. plans.py finds its plan, and sdpa.py whether torch's
own kernels should take it. cache/ is the KV cache. The rest fits all that into torch: its tracers
(tracing.py, dynamo.py), its FLOP counter (flops.py), its activation checkpointing (refills.py) and its
private names (compat.py).
"""
