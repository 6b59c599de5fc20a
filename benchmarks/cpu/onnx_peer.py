"""ONNX Runtime's GroupQueryAttention, on tensors in its layout and a cache that it updates in place."""

from __future__ import annotations

from collections.abc import Callable

import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

_INPUTS = "q", "k", "v", "past_k", "past_v", "last", "length"
_OUTPUTS = "out", "present_k", "present_v"


def group_query_attention(q: Tensor, k: Tensor, v: Tensor, window: int = -1) -> Callable[[], Tensor]:
    """Causal attention of the last queries, in float32. Each call stores their keys and values again."""
    (batch, heads, queries, _), (_, kv_heads, length, _) = q.shape, k.shape
    new = [x[:, :, -queries:].transpose(1, 2).flatten(2).contiguous() for x in (q, k, v)]
    cache, out = [k.clone(), v.clone()], torch.empty_like(new[0])
    counts = torch.full((batch,), length - 1, dtype=torch.int32), torch.tensor(length, dtype=torch.int32)
    tensors = dict(zip(_INPUTS + _OUTPUTS, (*new, *cache, *counts, out, *cache), strict=True))

    session = _session(tensors, num_heads=heads, kv_num_heads=kv_heads, local_window_size=window)
    binding = session.io_binding()
    for name, x in tensors.items():
        bind = binding.bind_input if name in _INPUTS else binding.bind_output
        bind(name, "cpu", 0, x.numpy().dtype, x.shape, x.data_ptr())

    def run() -> Tensor:
        session.run_with_iobinding(binding)
        return tensors["out"].unflatten(2, (heads, -1)).transpose(1, 2)

    return run


def _session(tensors: dict[str, Tensor], **attributes: int) -> onnxruntime.InferenceSession:
    described = [
        helper.make_tensor_value_info(
            name, TensorProto.FLOAT if x.is_floating_point() else TensorProto.INT32, x.shape
        )
        for name, x in tensors.items()
    ]
    node = helper.make_node("GroupQueryAttention", _INPUTS, _OUTPUTS, domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "attention", described[: len(_INPUTS)], described[len(_INPUTS) :])
    operators = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
    model = helper.make_model(graph, opset_imports=operators, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
