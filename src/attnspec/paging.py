"""`attnspec.paged`: attention on a KV cache that someone else keeps, such as a serving engine.

Here its arguments are read, and the call is made one op wherever torch must see it. `runtime/paged.py` does
the work.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnspec import op
from attnspec.backends.lse import whole_lse
from attnspec.compiler.layout import Layer, Layout
from attnspec.module import module_for
from attnspec.runtime import rounding, tracing
from attnspec.runtime.batch import Array, as_tensor
from attnspec.runtime.call import Keywords, Results, empty_results, pattern_of, read_call
from attnspec.runtime.paged import PagedKeys, attend


def paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    pattern: Layout | Layer | str,
    cu_seqlens_q: Array,
    lengths: Array,
    block_table: Array,
    *,
    backend: str = "auto",
    attention_mask: Array | None = None,
    query_mask: Array | None = None,
    inputs: Mapping[str, Array] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """Returns what `varlen` does, for keys and values that lie in pages. It has no gradient.

    The keywords are those of `varlen`. An array over the keys counts them sequence after sequence.

    Args:
        q: (tokens, heads, head_dim). Sequence `s` has those from `cu_seqlens_q[s]` up to the next entry.
        k_pages: (pages, page_size, kv_heads, head_dim), with any strides.
        v_pages: (pages, page_size, kv_heads, value_dim). Under `key_bits` or `value_bits`, pages of uint8
            hold what `pack` gives. Those of floats are copied, and the copies rounded, in every call.
        pattern: A layer, or a layout or text with one layer.
        cu_seqlens_q: (sequences + 1,): the running sum of the numbers of queries.
        lengths: (sequences,): the keys of each, whose last positions its queries are. With 0, its queries
            are padding.
        block_table: (sequences, most pages). The key at position `j` of sequence `s` is at
            `k_pages[block_table[s, j // page_size], j % page_size]`. An entry that no query needs may hold
            anything.

    Raises:
        ValueError: If the arguments do not fit each other, as far as the host can see without a wait.

    >>> zeros, values = torch.zeros(2, 2, 1, 1), torch.tensor([6.0, 8, 2, 4]).view(2, 2, 1, 1)
    >>> paged(zeros[0], zeros, values, "local(2)", [0, 2], [3], [[1, 0, -1]]).flatten()
    tensor([3., 5.])
    """
    tensors = q, k_pages, v_pages
    if [x.ndim if isinstance(x, Tensor) else None for x in tensors] != [3, 4, 4]:
        shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in tensors]
        raise ValueError(
            f"got q, k_pages and v_pages of {shapes}; expected tensors of (tokens, heads, head_dim) and "
            "(pages, page_size, kv_heads, head_dim)"
        )
    if cu_seqlens_q is None or lengths is None or block_table is None:
        raise TypeError("paged needs cu_seqlens_q, lengths and block_table")
    tracing.refuse_transforms("paged")
    arrays = as_tensor(cu_seqlens_q), as_tensor(lengths), as_tensor(block_table)
    keys = PagedKeys(k_pages.transpose(1, 2), v_pages.transpose(1, 2), *arrays)
    keys.check()
    scoring: dict[str, Any] = {
        "scale": scale,
        "softcap": softcap,
        "sink_logits": sink_logits,
        "dropout_p": dropout_p,
    }
    keywords = Keywords(attention_mask, query_mask=query_mask, inputs=inputs, **scoring)
    module = module_for(pattern, backend)
    as_row = q.transpose(0, 1)[None]
    k, v = keys.samples(module.layer, as_row)
    call = read_call(module.pattern, backend, as_row, k, v, keywords, training=True, cached=True)
    if not {k_pages.dtype, v_pages.dtype} <= {call.k.dtype, torch.uint8}:
        raise ValueError(
            f"autocast asks for {call.k.dtype}, and pages of {k_pages.dtype} and {v_pages.dtype} are never "
            "converted: turn it off for this call"
        )
    if tracing.needs_dispatcher(*call.differentiable, *arrays, *call.scoring.links.values()):
        out, lse = torch.ops.attnspec.paged(*keys, *op.Arguments.of(call))
    else:
        out, lse = attend(call, keys)
    return (out, whole_lse(lse)) if return_lse else out


def pack(x: Tensor, bits: int, backend: str = "auto") -> Tensor:
    """Returns keys or values in 8 or 4 bits, for the pages of a layer with `key_bits` or `value_bits`.

    The result is uint8. Its last axis has the bytes of one head of one token. The others are those of `x`.

    Raises:
        ValueError: If `bits` is neither, or `x` is no tensor of floats with a last axis.

    >>> pack(torch.randn(5, 2, 64), 4).shape
    torch.Size([5, 2, 36])
    """
    if bits not in (8, 4):
        raise ValueError(f"bits is {bits!r}; expected 8 or 4")
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim and x.shape[-1]):
        raise ValueError("expected a tensor of floats, whose last axis is a head")
    rows = x.reshape(1, 1, -1, x.shape[-1])
    packed = tracing.outside_graph(rounding.packed, rows, int(bits), backend)
    return packed.view(*x.shape[:-1], packed.shape[3])


# Exported programs store this name and schema. The host may read the lengths, so `torch.compile` must keep
# the op out of its CUDA graphs.
torch.library.define(
    "attnspec::paged",
    "(Tensor k_pages, Tensor v_pages, Tensor cu_seqlens_q, Tensor lengths, Tensor block_table, "
    f"{op.SCHEMA}) -> (Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)
_OWN_ARGUMENTS = len(PagedKeys._fields)  # the fields of `op.Arguments` follow them


@torch.library.impl("attnspec::paged", "default")
def _paged(*values: Any) -> Results:
    """Runs the op. It checks again, since an exported program calls it with nothing before it."""
    keys = PagedKeys(*values[:_OWN_ARGUMENTS])
    keys.check()
    arguments = op.Arguments(*values[_OWN_ARGUMENTS:])
    k, v = keys.samples(pattern_of(arguments.pattern, arguments.layer).layer, arguments.q)
    return attend(arguments._replace(k=k, v=v).call(cached=True), keys)


@torch.library.register_fake("attnspec::paged")
def _empty_results(*values: Any) -> Results:
    arguments = op.Arguments(*values[_OWN_ARGUMENTS:])
    out, lse = empty_results(arguments.q.transpose(0, 2), arguments.v)
    return out[:, :, 0], lse[:, :, 0]


def _refuse_gradient(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError("paged has no gradient: train with varlen, or call it under torch.no_grad()")


torch.library.register_autograd("attnspec::paged", _refuse_gradient)
