"""transformers' Mamba mixer, made to honour padding, documents and our cache, for `layers.MambaBlock`.

The mixer knows nothing of documents, and its scan starts from an empty state whatever its cache holds.
So each document is scanned as a row of its own, and tokens that follow cached ones go one at a time.

Hidden states are (batch, length, d_model). `positions` is (batch, length): each token's position in its
document, so 0 starts a document, and -1 at padding. A **state** is a pair: the convolution's last inputs, and
the recurrent state. The functions take the mixer as an argument, so that FSDP or a checkpoint may wrap it.
"""

from __future__ import annotations

import math
from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer
from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

from attnspec import stored
from attnspec.runtime.cache import History, State


@stored.storable
class TimeStepProjection(nn.Linear):
    """The mixer's `dt_proj`, with Mamba's initialisation in its own `reset_parameters`."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Makes softplus of the bias log-uniform between 0.001 and 0.1, as in the paper."""
        super().reset_parameters()
        step = torch.empty_like(self.bias, dtype=torch.float32).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.bias.copy_(step.expm1().log())


@stored.storable
class ResettableMambaMixer(MambaMixer):
    """transformers' mixer with `reset_parameters`, so that it can be built on the meta device.

    Each module resets only the parameters that it holds itself, so the order of the calls does not matter.
    """

    def __init__(self, d_model: int) -> None:
        # The sizes are Jamba's, and are spelled out because checkpoints depend on them.
        config = MambaConfig(hidden_size=d_model, num_hidden_layers=1, expand=2, conv_kernel=4, state_size=16)
        super().__init__(config, layer_idx=0)
        self.dt_proj = TimeStepProjection(self.time_step_rank, self.intermediate_size)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        # Made from the parameter, so that it also serves one that FSDP has sharded by rows.
        self.A_log.copy_(torch.ones_like(self.A_log).cumsum(1).log())
        self.D.fill_(1)

    def empty_state(self, hidden: Tensor) -> State:
        """Returns the state before any token, for the rows of `hidden`."""
        shape = len(hidden), self.intermediate_size
        conv_inputs = hidden.new_zeros((*shape, self.conv_kernel_size))
        return conv_inputs, hidden.new_zeros((*shape, self.ssm_state_size), dtype=torch.float32)


def mix(mixer: nn.Module, hidden: Tensor, positions: Tensor | None) -> Tensor:
    """Returns the mixer's output, with no cache. `positions` is None if each row is one whole document."""
    if not hidden.numel():
        return hidden
    if positions is None:
        return mixer(hidden)
    return _scan(mixer, hidden, positions, None)


def mix_cached(mixer: nn.Module, hidden: Tensor, positions: Tensor, history: History) -> Tensor:
    """Returns the mixer's output for tokens that follow those in `history`, and advances the history."""
    length = hidden.shape[1]
    # Only a first call can be scanned. Its last tokens go singly too: a rollback needs the state after each.
    scanned = 0 if history.length else max(length - history.depth, 0)
    state = history.latest
    states = []
    outputs = []
    if scanned:
        state = tuple(map(torch.zeros_like, state))
        outputs.append(_scan(mixer, hidden[:, :scanned], positions[:, :scanned], state))
        states.append(state)
    for slot in range(scanned, length):
        out, state = _step(mixer, hidden[:, slot : slot + 1], positions[:, slot, None, None], state)
        outputs.append(out)
        states = [*states, state][-history.depth - 1 :]
    history.advance(length, states)
    return torch.cat(outputs, 1)


def _scan(mixer: nn.Module, hidden: Tensor, positions: Tensor, final_state: State | None) -> Tensor:
    """Returns the output of each document alone. Writes the state after each row's last to `final_state`.

    The mixer takes rows of one length, so shorter documents get filler. Documents whose sizes round up to
    the same power of two go together, which keeps the filler under half: 3, 4 and 9 tokens take two calls.
    """
    row, slot = (positions >= 0).nonzero(as_tuple=True)  # of each real token
    starts = (positions[row, slot] == 0).nonzero()[:, 0]  # of each document, among the real tokens
    sizes = starts.diff(append=starts.new_tensor([len(row)]))
    ends_row = row[starts].diff(append=row.new_tensor([-1])) != 0
    out = torch.zeros_like(hidden)
    octaves = sizes.float().log2().ceil()
    for octave in octaves.unique():
        in_group = octaves == octave
        size = sizes[in_group, None]
        width = int(size.max())
        # Filler goes last, where it cannot matter; but first, and masked, if the final state is wanted.
        filler_before = torch.zeros_like(size) if final_state is None else width - size
        position = torch.arange(width, device=size.device) - filler_before
        real = (position >= 0) & (position < size)
        token = starts[in_group, None] + position * real
        documents = hidden[row[token], slot[token]]
        if final_state is None:
            mixed = mixer(documents)
        else:
            cache = _cache_of(None)
            mixed = mixer(documents, cache, real)
            is_last = ends_row[in_group]
            for by_row, by_document in zip(final_state, _state_of(cache), strict=True):
                by_row[row[starts[in_group]][is_last]] = by_document[is_last].to(by_row.dtype)
        out[row[token[real]], slot[token[real]]] = mixed[real].to(out.dtype)
    return out


def _step(mixer: nn.Module, token: Tensor, position: Tensor, state: State) -> tuple[Tensor, State]:
    """Returns the output for one token in each row, and the next state.

    A document's first token starts from an empty state. Padding gives zeros, and leaves the state as it is.
    """
    is_padding = position < 0
    cache = _cache_of(tuple(part.masked_fill(position == 0, 0) for part in state))
    out = mixer(token, cache).masked_fill(is_padding, 0).to(token.dtype)
    if out.requires_grad:
        out.register_hook(_refuse_gradient)
    return out, tuple(old.where(is_padding, new) for old, new in zip(state, _state_of(cache), strict=True))


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise NotImplementedError("gradients do not flow through cached tokens: train without a cache")


def _cache_of(state: State | None) -> Cache:
    """Returns a transformers cache of one layer, which is how the mixer takes and gives a state."""
    cache = Cache(layers=[LinearAttentionLayer()])
    if state is not None:
        cache.update_conv_state(state[0], 0)
        cache.update_recurrent_state(state[1], 0)
    return cache


def _state_of(cache: Cache) -> State:
    return cache.layers[0].conv_states[0].detach(), cache.layers[0].recurrent_states[0].detach()
