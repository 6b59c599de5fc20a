"""transformers' Mamba mixer with `reset_parameters`, so that it can be built on the meta device.

Each module resets only the parameters that it holds itself, so the order of the calls does not matter.
"""

from __future__ import annotations

import math

import torch
from torch import nn
from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

from attnspec import stored


@stored.storable
class TimeStepProjection(nn.Linear):
    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As in the paper: softplus of the bias is log-uniform between 0.001 and 0.1."""
        super().reset_parameters()
        step = torch.empty_like(self.bias, dtype=torch.float32).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.bias.copy_(step.expm1().log())


@stored.storable
class Mixer(MambaMixer):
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
