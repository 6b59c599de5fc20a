"""`attnspec.varlen`: sequences of any lengths, end to end, as FlashAttention takes them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from attnspec.compiler.layout import Layer, Layout
from attnspec.module import module_of
from attnspec.runtime.batch import as_tensor
from attnspec.runtime.sequence_ids import sequence_ids, shared_padding

_INSTEAD = {
    **dict.fromkeys(("document_ids", "query_document_ids", "batch"), "the cu_seqlens give the documents"),
    **dict.fromkeys(("causal", "window_size", "alibi_slopes"), "the pattern says that"),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k", "deterministic"), "leave it out"),
    **dict.fromkeys(("seqused_q", "seqused_k"), "query_mask and attention_mask say which tokens are real"),
    "softmax_scale": "write scale",
    "return_attn_probs": "return_lse gives the log-sum-exp",
}


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Layout | Layer | str,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    **keywords: Any,
) -> Any:
    """Attention on (tokens, heads, head_dim) tensors. Sequence `s` has tokens `cu_seqlens[s]` up to the next.

    It takes the keywords of `attention`, for a batch of one row. The log-sum-exp is (tokens, heads).
    """
    if not all(isinstance(x, Tensor) and x.ndim == 3 for x in (q, k, v)):
        found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (q, k, v)]
        raise ValueError(f"got q, k and v of {found}; expected tensors of (tokens, heads, head_dim)")
    if name := next((name for name in keywords if name in _INSTEAD), None):
        raise TypeError(f"varlen takes no {name}: {_INSTEAD[name]}")
    if keywords.get("cache") is not None:
        raise ValueError("varlen takes no cache: call a layer with the new tokens and their document_ids")
    starts = as_tensor(cu_seqlens_q), as_tensor(cu_seqlens_k)
    if starts[0] is None or starts[1] is None:
        raise TypeError("varlen needs cu_seqlens_q and cu_seqlens_k: for self-attention, pass one twice")
    query_ids, key_ids = sequence_ids(*starts, q.shape[0], k.shape[0])
    module = module_of(pattern, keywords.pop("backend", "auto"))
    mask = keywords.get("attention_mask")
    if mask is not None and keywords.get("query_mask") is None and not module.layer.cross:
        # Queries that have ids of their own would all count as real, and so move to other positions.
        keywords["query_mask"] = shared_padding(as_tensor(mask), query_ids, key_ids)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    results = module.forward(q, k, v, query_document_ids=query_ids, document_ids=key_ids, **keywords)
    if isinstance(results, tuple):
        return tuple(x[0].transpose(0, 1).contiguous() for x in results)
    return results[0].transpose(0, 1).contiguous()
