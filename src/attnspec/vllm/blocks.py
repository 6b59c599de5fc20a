"""The scheduler's side: which blocks a request keeps, which prefixes it may reuse, and who shares a table.

vLLM has a manager for each group of layers, which lists each request's blocks by position. A freed block's
place holds the pool's null block. Our manager knows no pattern, only the lifetime of each block, which
`analysis/serving.py` takes from the liveness proof.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from attnspec.analysis.serving import Engine, Lifetimes, Need, most_blocks, pack
from attnspec.vllm import compat


class Manager(compat.SingleTypeKVCacheManager):
    """Frees each block of a request as soon as no later query can see it."""

    @dataclass(frozen=True, slots=True)
    class Params(compat.SingleTypeKVCacheManager.Params):
        lifetimes: Lifetimes

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.lifetimes: Lifetimes = self.manager_config.params.lifetimes
        self.dying_order = sorted(range(len(self.lifetimes)), key=self.lifetimes.__getitem__)

    @classmethod
    def max_admission_blocks(
        cls, config: compat.ManagerConfig, block_size: int, max_in_flight_tokens: int, max_model_len: int
    ) -> int:
        """Returns the most blocks that a request holds at once."""
        return most_blocks(config.params.lifetimes, Engine(max_model_len, block_size, max_in_flight_tokens))

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        """Frees the request's blocks that are dead after so many finished tokens."""
        blocks = self.req_to_blocks.get(request_id)
        if not blocks:
            return
        dead = bisect_right(self.dying_order, processed_computed_tokens, key=self.lifetimes.__getitem__)
        freed = []
        for place in reversed(range(dead)):
            index = self.dying_order[place]
            if blocks[index].is_null:  # then so are all that died before it
                break
            freed.append(blocks[index])
            blocks[index] = self.block_pool.null_block
        self.block_pool.free_blocks(freed)

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Sequence[bytes],
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: Any,
        block_size: int,
        manager_config: compat.ManagerConfig,
        alignment_tokens: int,
        dcp_world_size: int = 1,
        num_request_tokens: int | None = None,
    ) -> tuple[tuple[list[compat.KVCacheBlock], ...], int]:
        """Returns each group's blocks of the longest prefix whose live blocks are cached, and its length."""
        lifetimes = manager_config.params.lifetimes
        hashes = compat.resolve_block_hashes(block_hashes, block_pool.hash_block_size, block_size)
        cached = []  # for each position, the block of each group, or None
        length = 0
        shortest = 0  # a prefix that goes past a missing block must outlive it
        for index, block_hash in zip(range(max_length // block_size), hashes, strict=False):
            cached.append(block_pool.get_cached_block(block_hash, kv_cache_group_ids))
            if cached[index] is None:
                shortest = max(shortest, lifetimes[index])
            if shortest > max_length:
                break
            end = (index + 1) * block_size
            if end >= shortest and end % alignment_tokens == 0:
                length = end

        hits = tuple([block_pool.null_block] * (length // block_size) for _ in kv_cache_group_ids)
        for index in range(length // block_size):
            if lifetimes[index] > length:
                for hit, block in zip(hits, cached[index], strict=True):
                    hit[index] = block
        return hits, length


def make_groups(
    config: compat.VllmConfig, layers: dict[str, compat.KVCacheLayerConfig]
) -> list[compat.KVCacheGroup]:
    """Returns the groups of the model's parts, which vLLM calls layers.

    vLLM's own groups would need pages of one size, and be padded to the rarest kind. This is also the last
    check that the pattern runs in every layer: one that attends by other means would be dense.
    """
    names = list(layers)
    for name in names:
        if layers[name].manager_cls is not Manager:
            raise ValueError(
                f"attnspec cannot serve {name}: it does not use vLLM's common attention layer, "
                "or its worker has not loaded the plug-in"
            )
    depth = config.model_config.get_total_num_hidden_layers()
    numbers = sorted(map(compat.extract_layer_index, {name.rpartition(".")[0] for name in names}))
    if numbers != list(range(depth)):
        raise ValueError(f"attnspec expected one attention in each of {depth} layers, but found {numbers}")

    needs = [
        Need(part.manager_config.params.lifetimes, part.spec.page_size_bytes) for part in layers.values()
    ]
    block_size = config.cache_config.block_size
    engine = Engine(config.model_config.max_model_len, block_size, config.max_in_flight_tokens)
    groups = []
    for members, lifetimes in pack(needs, engine).groups:
        specs = {names[index]: layers[names[index]].spec for index in members}
        shared = {name: Manager.layer_config(spec, lifetimes=lifetimes) for name, spec in specs.items()}
        groups.append(compat.KVCacheGroup.from_layers(shared))
    compat.init_logger("vllm.attnspec").info(
        "attnspec: serving a pattern, with %d calls for %d layers and %d block tables",
        len(names),
        depth,
        len(groups),
    )
    return groups
