"""What happens between a layer's call and a backend.

call.py and batch.py check the arguments into a `Call`. plans.py finds its plan, and sdpa.py whether torch's
own kernels should take it. cache/ is the KV cache. The rest fits all that into torch: what watches a call
(tracing.py), the FLOP counter (flops.py), activation checkpoints (refills.py), what Dynamo must not look into
(dynamo.py), and torch's private names (compat.py).
"""
