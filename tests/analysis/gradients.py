"""The gradients of `attnspec.reference`, from the backward pass that `verify` holds the kernels to."""

from types import SimpleNamespace
from unittest import mock

import numpy as np

import attnspec
from attnspec.backends.reference.attention import Attention


def reference_gradients(layer, q, k, v, grad_out, grad_lse, **keywords):
    """Returns the gradients `q`, `k`, `v`, `sink_logits` and `inputs` of that call of `reference`."""
    with mock.patch.object(Attention, "forward", autospec=True, side_effect=Attention.forward) as forward:
        attnspec.reference(layer, q, k, v, **keywords)
    (attention,) = forward.call_args.args
    out, lse = attention.forward()
    delta = attention.row_delta(out, np.asarray(grad_out), np.asarray(grad_lse))
    q, k, v, inputs = attention.backward(lse, delta, np.asarray(grad_out))
    return SimpleNamespace(q=q, k=k, v=v, sink_logits=attention.sink_gradient(lse, delta), inputs=inputs)
