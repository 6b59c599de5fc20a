"""A step of layers that share their keys. The last one stores them for all, so all must bring the same."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from attnspec.runtime.call import Call


class SharedStep:
    """Values are compared on the CPU only: elsewhere that would be a synchronisation."""

    def __init__(self, first: Call) -> None:
        self._number, self._count = first.pattern.layer.number, first.k.shape[2]
        self._first = {name: x if x is None else x.clone() for name, x in _compared(first).items()}
        self._inputs: dict[str, Tensor] = {}

    def join(self, call: Call, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name, x in _compared(call).items():
            if call.k.shape[2] != self._count or _differ(x, self._first[name]):
                raise ValueError(
                    f"layer {call.pattern.layer.number} shares its keys with layer {self._number}, and got "
                    f"another {name}. With kv_from, pass both the same k, v, attention_mask and document_ids"
                )
        self._inputs.update({name: x.clone() for name, x in inputs.items()})
        return self._inputs


def _compared(call: Call) -> dict[str, Tensor | None]:
    k, v = (x.detach()[:, :, -1] for x in (call.k, call.v))
    return {
        "k": k,
        "v": v,
        "attention_mask": call.batch.attention_mask,
        "document_ids": call.batch.document_ids,
    }


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is not b
    if a.shape[1:] != b.shape[1:]:
        return True
    return a.is_cpu and b.is_cpu and not bool(((a == b) | (a != a) & (b != b)).all())
