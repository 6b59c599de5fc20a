"""How model families differ, by their configs' `model_type`.

A family whose layers call transformers' attention interface needs no entry to take a pattern. The subclasses
that some need are named by text, so that only the models in use are imported.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from attnspec.hf import compat

HUB = "hub"  # the input that stands for Longformer's global_attention_mask


@dataclass(frozen=True)
class Family:
    """What `apply` must know of a family, where it differs from the usual."""

    # For each class whose own code cannot run a pattern, the subclass that takes over: "module:name".
    subclasses: Mapping[str, str] = field(default_factory=dict)
    # Whether those are its attention classes, as it does not call the interface.
    own_attention: bool = False
    # A function of the config and the stack that gives each layer's attributes for those: "module:name".
    attributes: str | None = None
    # What those subclasses use of the family's private code.
    private_names: tuple[compat.Member, ...] = ()
    # Whether nothing but attention mixes tokens, and attention is told of packed documents.
    packs: bool = True
    # Whether its layers read a token's slot, whatever `position_ids` say. It then takes no trees.
    counts_slots: bool = False
    # Whether it pools a token that may be padding. Padding then counts in `i` and `j`, and has outputs.
    reads_padding: bool = False
    # Whether it takes `streaming=True`: just before attention, it rotates channel c with c + half of those
    # that rotate.
    streams: bool = False
    # If its layers can be given no inputs but these: the argument of `forward` that carries each.
    inputs: Mapping[str, str] | None = None


_GPT_NEO = "attnspec.hf.families.gpt_neo:PatternedGPTNeoAttention"

FAMILIES = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "gpt_neox", "gpt_oss", "llama"), Family(streams=True)),
    **dict.fromkeys(("mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3"), Family(streams=True)),
    **dict.fromkeys(("siglip_text_model", "siglip2_text_model"), Family(packs=False, reads_padding=True)),
    "big_bird": Family(
        {"BigBirdAttention": "attnspec.hf.families.big_bird:PatternedBigBirdAttention"},
        own_attention=True,
        attributes="attnspec.hf.families.big_bird:layer_attributes",
        private_names=(compat.BIG_BIRD_DRAW, compat.BIG_BIRD_PLAN, compat.BIG_BIRD_DRAW_BY_PLAN),
    ),
    "gpt_neo": Family(
        {"GPTNeoSelfAttention": _GPT_NEO, "GPTNeoFlashAttention2": _GPT_NEO},
        own_attention=True,
        private_names=(compat.GPT_NEO_ATTEND,),
    ),
    "jamba": Family({"JambaMambaMixer": "attnspec.hf.families.jamba:ContinuingJambaMixer"}),
    "llama4_text": Family(counts_slots=True),  # for the temperature of its layers without rotary positions
    "longformer": Family(
        {"LongformerSelfAttention": "attnspec.hf.families.longformer:PatternedLongformerAttention"},
        own_attention=True,
        attributes="attnspec.hf.families.longformer:layer_attributes",
        packs=False,
        inputs={HUB: "global_attention_mask"},
    ),
}


def family_of(model_type: str) -> Family:
    """Returns the family's entry, or the usual if it has none."""
    return FAMILIES.get(model_type, Family())
