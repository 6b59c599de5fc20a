"""vLLM's engine gives the tokens of `attnspec.hf`, in the memory that `cost` says."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.attention.backend import CommonAttentionMetadata

import attnspec
import attnspec.hf
from attnspec.cli import main
from benchmarks.local_vllm import serving
from tests.vllm.engines import (
    LENGTH,
    PATTERN,
    SETTINGS,
    check_engine,
    check_tokens,
    engine,
    prompts,
    saved,
    scheduler_of,
    tiny,
)

MEMORY = 2**20  # for two or three of the longest requests


def counted_requests(llm, folder, capsys, monkeypatch):
    """Returns what `attnspec cost` says of the engine's checkpoint and settings."""
    config = llm.llm_engine.vllm_config
    options = {
        "--model": folder,
        "--seq": LENGTH,
        "--dtype": "float32",
        "--memory": config.cache_config.kv_cache_memory_bytes,
        "--block-size": config.cache_config.block_size,
        "--in-flight": config.max_in_flight_tokens,
        "--tensor-parallel": config.parallel_config.tensor_parallel_size,
    }
    monkeypatch.setattr("sys.argv", ["attnspec", "cost", "--json", *(f"{k}={v}" for k, v in options.items())])
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        main()
        raise SystemExit
    assert not stopped.value.code
    return json.loads(capsys.readouterr().out)["costs"][0]["serving"]["requests"]


def capacity_of(llm):
    return llm.llm_engine.vllm_config.cache_config.kv_cache_max_concurrency


class TestOneEngine:
    """A Llama, which vLLM builds with transformers' code. The other families have vLLM's own."""

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("llama")
        torch.manual_seed(0)
        model = saved(folder)
        with engine(folder, kv_cache_memory_bytes=MEMORY) as llm:
            yield llm, model, folder

    @pytest.fixture(autouse=True)
    def _empty_pool(self, served):
        pool = scheduler_of(served[0]).kv_cache_manager.block_pool
        assert served[0].reset_prefix_cache()
        yield
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1  # all but the null block

    def test_prefills_in_chunks_beside_single_tokens(self, served):
        llm, model, _ = served
        check_engine(llm, model, prompts(1, 7, 200, 49, 64))

    @pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no shim")
    def test_the_shim_turns_away_sampling_and_goes_on(self, served):
        llm, model, _ = served
        with pytest.raises(VLLMValidationError, match="temperature of 0"):
            llm.generate({"prompt_token_ids": [5]}, use_tqdm=False)
        check_engine(llm, model, prompts(3))

    def test_the_comparison_tells_another_pattern(self, served):
        llm, _, folder = served
        other = type(served[1]).from_pretrained(folder)
        attnspec.hf.apply(other, PATTERN.replace("local(20)", "local(21)"))
        with pytest.raises(AssertionError):
            check_engine(llm, other, prompts(60))

    def test_heads_that_keep_the_same_keys_share_a_call(self, served):
        layers = served[0].llm_engine.vllm_config.compilation_config.static_forward_context
        parts = [layers[f"model.layers.{number}.self_attn.attn"].attnspec_parts for number in range(4)]
        assert [sorted(part.kv_heads.tolist() for part in layer) for layer in parts] == [
            [[0, 2], [1], [3]],
            [[0, 3], [1], [2]],
            [[0, 2, 3], [1]],
            [[0, 1, 2, 3]],
        ]

    def test_cost_counts_the_requests_that_vllm_does(self, served, capsys, monkeypatch):
        llm, _, folder = served
        assert counted_requests(llm, folder, capsys, monkeypatch) == capacity_of(llm)

    def test_the_longest_request_holds_no_more_than_was_counted(self, served, monkeypatch):
        llm, model, _ = served
        pool = scheduler_of(llm).kv_cache_manager.block_pool
        held = []
        take = pool.get_new_blocks

        def watched(count):
            blocks = take(count)
            held.append(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())
            return blocks

        monkeypatch.setattr(pool, "get_new_blocks", watched)
        check_engine(llm, model, prompts(LENGTH - 12))
        counted = pool.num_gpu_blocks / capacity_of(llm)
        assert 0.85 * counted < max(held) <= counted

    def test_prefixes_are_reused_though_their_blocks_were_freed(self, served):
        llm, model, _ = served
        text, ending = prompts(150, 10)
        check_engine(llm, model, [text])
        results = check_engine(llm, model, [text + ending, text[:70] + ending, text])
        assert [result.num_cached_tokens for result in results] == [144, 64, 144]

    def test_a_prefix_needs_its_live_blocks_and_no_others(self, served):
        llm, model, _ = served
        (text,) = prompts(150)
        check_engine(llm, model, [text])
        cache = scheduler_of(llm).kv_cache_manager
        managers = cache.coordinator.single_type_managers
        # The group of `sinks(3) | local(20)`, whose block of tokens 8 to 15 is dead from 35 on.
        group = next(manager for manager in managers if manager.lifetimes[:2] == (LENGTH, 35))
        suffix = group.kv_cache_group_id.to_bytes(4, "big")

        def hit_without(index):
            blocks = (block for block in cache.block_pool.blocks if block.block_hash)
            of_group = (block for block in blocks if block.block_hash.endswith(suffix))
            cache.evict_blocks({b.block_id for b in of_group if b.block_hash_num_tokens == (index + 1) * 8})
            return check_engine(llm, model, [text])[0].num_cached_tokens

        assert hit_without(5) == 144  # dead by then
        assert hit_without(16) == 128  # in the window
        assert hit_without(0) == 0  # the sinks

    def test_a_step_of_single_tokens_reads_nothing_on_the_host(self, served):
        """A tensor on the meta device has no values to read. `paged` has its own test of this."""
        layers = served[0].llm_engine.vllm_config.compilation_config.static_forward_context
        builder = next(iter(layers.values())).get_attn_backend().get_builder_cls()(None, [], None, "meta")
        numbers = torch.empty(5, dtype=torch.int32, device="meta")
        batch = CommonAttentionMetadata(numbers, None, numbers, 4, 4, 1, LENGTH, numbers[:, None], numbers)
        assert all(array._base is numbers for array in builder.build(0, batch))

    def test_requests_that_are_preempted(self, served, monkeypatch):
        llm, model, _ = served
        scheduler = scheduler_of(llm)
        preempted = []
        preempt = scheduler._preempt_request
        monkeypatch.setattr(
            scheduler, "_preempt_request", lambda *args, **kwargs: preempted.append(preempt(*args, **kwargs))
        )
        check_engine(llm, model, prompts(*range(60, 72)), tokens=60)
        assert preempted


FAMILIES = {
    "qwen3": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5},
    "gemma3_text": {"sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 40},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_on_a_stock_model_with_its_own_scale_softcap_and_sinks(family, tmp_path):
    """The file is cycled, and takes the place of the model's windows, which are narrower."""
    model = tiny(family, **FAMILIES[family])
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, std=3)
    model.save_pretrained(tmp_path)
    file = tmp_path / "pattern.attn"
    file.write_text("sinks(2) | local(10 + layer) if h // 2 % 2 else strided(3); local(4) | top(2, block=8)")
    attnspec.hf.apply(model, attnspec.load(file))
    with engine(tmp_path, additional_config={"attnspec": str(file)}) as llm:
        check_engine(llm, model, prompts(90, 5))
        entry = llm.llm_engine.vllm_config.additional_config["attnspec"]
    assert attnspec.parse(entry["pattern"]) == attnspec.parse(f"layers 4; {file.read_text()}")


def test_fewer_bits_that_differ_by_layer(tmp_path, capsys, monkeypatch):
    """It has few tokens, since vLLM's own errors would now and then tip a number over to the next step."""
    pattern = (
        "(global if h < 2 else local(9)) with key_bits=8, value_bits=4; global; local(4) with value_bits=4"
    )
    model = saved(tmp_path, pattern=pattern)
    with engine(tmp_path) as llm:
        check_engine(llm, model, prompts(14, 3), tokens=6)
        assert counted_requests(llm, tmp_path, capsys, monkeypatch) == pytest.approx(capacity_of(llm))


def test_the_option_overrules_the_checkpoint(tmp_path):
    model = saved(tmp_path, pattern="local(3)")
    attnspec.hf.apply(model, PATTERN)
    option = {"attnspec": {"pattern": PATTERN}}
    with engine(tmp_path, additional_config=option) as llm:
        check_engine(llm, model, prompts(70, 9))


def test_tensor_parallelism_counts_the_whole_models_heads(tmp_path, capsys, monkeypatch):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    model = saved(tmp_path)
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        check_engine(llm, model, prompts(130, 9))
        assert counted_requests(llm, tmp_path, capsys, monkeypatch) == capacity_of(llm)


def test_the_openai_server_with_16_clients(tmp_path):
    model = saved(tmp_path)
    flags = [f"--{name}={value}" for name, value in SETTINGS.items() if not isinstance(value, bool)]
    flags += [f"--{name}" for name, value in SETTINGS.items() if value is True]
    batch = prompts(*range(5, 85, 5))
    with serving(tmp_path, tmp_path / "log", *flags) as server, ThreadPoolExecutor(len(batch)) as clients:
        choices = list(clients.map(lambda prompt: server.complete(prompt, 10), batch))
    for prompt, choice in zip(batch, choices, strict=True):
        check_tokens(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    assert "attnspec: serving a pattern, with 9 calls for 4 layers" in server.log.read_text()
