"""transformers' Mamba mixer, made to honour padding, documents and our cache.

The mixer knows nothing of documents, and its scan starts from an empty state whatever its cache holds.
So each document is scanned as a row of its own, and tokens that follow cached ones go one at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from attnspec.blocks.history import History, State
from attnspec.extras import require

Mix = Callable[..., Tensor]  # of hidden states, and optionally a cache of one layer and a padding mask


def new_mixer(d_model: int) -> nn.Module:
    require("transformers")
    from attnspec.blocks.mamba_mixer import Mixer

    return Mixer(d_model)


def empty_state(mixer: Any, hidden: Tensor) -> State:
    """The convolution's last inputs, and the recurrent state."""
    shape = len(hidden), mixer.intermediate_size
    conv = hidden.new_zeros((*shape, mixer.conv_kernel_size))
    return conv, hidden.new_zeros((*shape, mixer.ssm_state_size), dtype=torch.float32)


def mix(mixer: Mix, hidden: Tensor, positions: Tensor | None) -> Tensor:
    """`positions` is (batch, length), with -1 for padding; None if each row is one whole document."""
    if not hidden.numel():
        return hidden
    return mixer(hidden) if positions is None else _scan(mixer, hidden, positions, None)


def mix_cached(mixer: Mix, hidden: Tensor, positions: Tensor, history: History) -> Tensor:
    length = hidden.shape[1]
    scanned = 0 if history.length else max(length - history.depth, 0)
    state, states, outputs = history.latest, [], []
    if scanned:
        state = tuple(map(torch.zeros_like, state))
        outputs.append(_scan(mixer, hidden[:, :scanned], positions[:, :scanned], state))
        states.append(state)
    for slot in range(scanned, length):
        out, state = _step(mixer, hidden[:, slot : slot + 1], positions[:, slot, None, None], state)
        outputs.append(out)
        states = [*states[len(states) > history.depth :], state]
    history.advance(length, states)
    return torch.cat(outputs, 1)


def _scan(mixer: Mix, hidden: Tensor, positions: Tensor, final: State | None) -> Tensor:
    """Mix each document alone, and write the state after each row's last one into `final`."""
    row, slot = (positions >= 0).nonzero(as_tuple=True)
    first = (positions[row, slot] == 0).nonzero()[:, 0]
    sizes = first.diff(append=first.new_tensor([len(row)]))
    ends_row = row[first].diff(append=row.new_tensor([-1])) != 0
    out = torch.zeros_like(hidden)
    octaves = sizes.float().log2().ceil()  # documents of like size go together, so filler is under half
    for octave in octaves.unique():
        alike = octaves == octave
        size = sizes[alike, None]
        place = torch.arange(int(size.max()), device=size.device)
        # Filler goes last, where it cannot matter; but first, and masked, if the final state is wanted.
        place = place.expand(len(size), -1) if final is None else place - (len(place) - size)
        real = (place >= 0) & (place < size)
        token = first[alike, None] + place * real
        documents = hidden[row[token], slot[token]]
        if final is None:
            mixed = mixer(documents)
        else:
            mixed = mixer(documents, cache := _cache_of(None), real)
            last = ends_row[alike]
            for whole, part in zip(final, _state_of(cache), strict=True):
                whole[row[first[alike]][last]] = part[last].to(whole.dtype)
        out[row[token[real]], slot[token[real]]] = mixed[real].to(out.dtype)
    return out


def _step(mixer: Mix, token: Tensor, position: Tensor, state: State) -> tuple[Tensor, State]:
    cache = _cache_of(tuple(part.masked_fill(position == 0, 0) for part in state))
    out = mixer(token, cache).masked_fill(position < 0, 0).to(token.dtype)
    if out.requires_grad:
        out.register_hook(_refuse_gradient)
    return out, tuple(old.where(position < 0, new) for old, new in zip(state, _state_of(cache), strict=True))


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise NotImplementedError("gradients do not flow through cached tokens: train without a cache")


def _cache_of(state: State | None) -> Any:
    from transformers.cache_utils import Cache, LinearAttentionLayer

    cache = Cache(layers=[LinearAttentionLayer()])
    if state is not None:
        cache.update_conv_state(state[0], 0)
        cache.update_recurrent_state(state[1], 0)
    return cache


def _state_of(cache: Any) -> State:
    return cache.layers[0].conv_states[0].detach(), cache.layers[0].recurrent_states[0].detach()
