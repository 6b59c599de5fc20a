"""What cannot be served is refused at start-up with its cause, and never runs dense."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.lora.peft_helper import PEFTHelper
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec

from attnspec.extras import Member
from attnspec.vllm import compat, register
from tests.vllm.engines import SETTINGS, SIZES, saved, tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    tiny("llama").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def patterned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterned")
    saved(folder, pattern="local(8)")
    return folder


def configure(folder, pattern=None, streaming=False, **changes):
    if pattern is not None:
        changes["additional_config"] = {"attnspec": {"pattern": pattern, "streaming": streaming}}
    return EngineArgs(str(folder), **SETTINGS | changes).create_engine_config()


def test_every_name_exists_in_the_pinned_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm=={compat.installed_version()}"]
    assert compat.installed_version() == compat.VERSION
    assert all(getattr(compat, name) for name in compat.HOMES)
    members = [member for member in vars(compat).values() if isinstance(member, Member)]
    assert len(members) == 4 and all(member.exists() for member in members)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("input part; same(part)", "cannot bring the input 'part'"),
        ("input t; global with score = qk + t[h]", "cannot bring the input 't'"),
        ("global | ahead(sinks(4))", "`ahead` would miss later keys"),
        ("bidirectional; local(8)", "a `bidirectional` file"),
        ("cross; global", "a `cross` file"),
        ("mamba; global", "a mixer's state"),
        ("global | mixer(state=4)", "a mixer's state"),
        ("local(4 + b)", "no batch row"),
        ("local(4) x5", "more than the 4 that it is used for"),
        ("where(j % (i - 200) == 0)", "zero"),
        ("global with score = qk + 1 // (i - 200)", "zero"),
        ("locl(4)", "unknown pattern 'locl'"),
    ],
)
def test_a_pattern(stock, pattern, cause):
    with pytest.raises(ValueError, match=cause):
        configure(stock, pattern)


def test_streaming_and_an_option_that_is_no_pattern(stock):
    with pytest.raises(ValueError, match="streaming=True"):
        configure(stock, "sinks(4) | local(8)", streaming=True)
    with pytest.raises(OSError, match="absent"):
        configure(stock, additional_config={"attnspec": "absent.attn"})


@pytest.mark.parametrize(
    "options",
    [
        {"attnspec": True},
        {"attnspec": None},
        {"attnspec": {"file": "a.attn"}},
        {"attnspec": {"pattern": "global", "steaming": True}},
        {"attnspc": "a.attn"},
        {"AttnSpec": "a.attn"},
        {"attn_spec": "a.attn"},
    ],
)
def test_an_option_that_is_mistyped(stock, options):
    with pytest.raises(ValueError, match="expected --additional-config"):
        configure(stock, additional_config=options)


def test_the_options_of_others_are_left_alone(stock):
    options = {"attention": 1, "spec": None}
    assert configure(stock, additional_config=options).additional_config == options


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"runner": "pooling"}, "a pooling model"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"tensor_parallel_size": 8, "decode_context_parallel_size": 2}, "context parallelism"),
        ({"kv_offloading_size": 1}, "KV transfer or offloading"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
    ],
)
def test_a_setting(patterned, changes, cause):
    with pytest.raises(ValueError, match=f"attnspec cannot serve a pattern with {cause}"):
        configure(patterned, distributed_executor_backend="mp", **changes)


@pytest.mark.parametrize(
    ("family", "architecture", "cause"),
    [
        ("deepseek_v2", "DeepseekV2ForCausalLM", "latent attention"),
        ("qwen3_next", "Qwen3NextForCausalLM", "mixers"),
    ],
)
def test_a_kind_of_model(family, architecture, cause, tmp_path):
    config = transformers.AutoConfig.for_model(family, architectures=[architecture], **SIZES)
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        configure(tmp_path, "local(8)")


def test_a_draft_model_with_a_pattern(stock, patterned):
    draft = {"method": "draft_model", "model": str(patterned), "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="a draft model that has a pattern"):
        configure(stock, speculative_config=draft)


@pytest.mark.parametrize(
    ("pattern", "changes", "cause"),
    [
        ("local(8) with scale=3", {}, "scale=3"),
        ("local(8) with sink_logits", {}, "the model has none"),
        ("local(8)", {"kv_cache_dtype": "fp8"}, "a quantized KV cache"),
    ],
)
def test_what_contradicts_a_layer(stock, pattern, changes, cause):
    config = configure(stock, pattern, **changes)
    with set_current_vllm_config(config), pytest.raises(ValueError, match=cause):
        Attention(8, 16, 1.0, prefix="layers.1.attn", cache_config=config.cache_config)


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        (Attention, {"alibi_slopes": [1.0] * 8}, "ALiBi of its own"),
        (Attention, {"attn_type": "encoder"}, "encoder attention"),
        (Attention, {"kv_sharing_target_layer_name": "layers.0.attn"}, "share their keys"),
        (Attention, {"chunk_lookback": -1}, "`chunk_lookback` in its attention"),
        (ChunkedLocalAttention, {"attention_chunk_size": 8}, "attends with ChunkedLocalAttention"),
    ],
)
def test_a_kind_of_layer(patterned, kind, arguments, cause):
    with set_current_vllm_config(configure(patterned)), pytest.raises(ValueError, match=cause):
        kind(8, 16, 1.0, prefix="layers.1.attn", **arguments)


def test_layers_that_the_pattern_did_not_reach(patterned):
    config = configure(patterned)
    spec = AttentionSpec(block_size=8, num_kv_heads=1, head_size=16, dtype=torch.float32)
    with pytest.raises(ValueError, match="does not use vLLM's common attention layer"):
        kv_cache_planning.get_global_kv_cache_groups(
            config, [{"0.attn": FullAttentionManager.layer_config(spec)}]
        )
    with pytest.raises(ValueError, match="one attention in each of 4 layers"):
        kv_cache_planning.get_global_kv_cache_groups(config, [{}])


@pytest.mark.parametrize("entry", [{"pattern": "local(8)", "streaming": False}, False])
def test_an_adapter_with_an_entry(stock, entry, tmp_path):
    configure(stock)  # this loads the plug-in
    adapter = {"r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    assert PEFTHelper.from_dict(adapter).r == 4
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter | {"attnspec": entry}))
    with pytest.raises(ValueError, match="merge it"):
        PEFTHelper.from_local_dir(str(tmp_path), None)


def test_another_release_refuses_patterns_and_nothing_else(stock, patterned, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    assert configure(stock).additional_config == {}
    with pytest.raises(ValueError, match=f"in vLLM {compat.VERSION} only, and this is 0.37.0"):
        configure(patterned)
    wrapped = []
    monkeypatch.setattr(Member, "wrap", lambda member, wrapper: wrapped.append(member))
    register.__wrapped__()
    assert wrapped == [compat.FINISH_CONFIG, compat.READ_ADAPTER]


def test_a_models_config_keeps_its_pattern_in_another_engines(patterned):
    first = configure(patterned)
    assert VllmConfig(model_config=first.model_config).additional_config == first.additional_config != {}


IN_A_NEW_PROCESS = """
import json, sys
from importlib.metadata import entry_points
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory

stock, patterned, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
try:
    LLM(patterned, **settings)
except ValueError as error:
    print("REFUSED", error)
cleanup_dist_env_and_memory()
assert "attnspec" not in sys.modules

before = set(sys.modules)
entry_points(group="vllm.general_plugins")["attnspec"].load()()
llm = LLM(stock, **settings)
layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
print("BACKENDS", [type(layer.impl).__module__.partition(".")[0] for layer in layers])
print("LOADED", *sorted(set(sys.modules) - before))
"""


def test_without_the_plugin_a_checkpoint_fails_and_without_a_pattern_the_plugin_does_nothing(
    stock, patterned
):
    settings = SETTINGS | {"block_size": 32, "enforce_eager": True}
    done = subprocess.run(
        [sys.executable, "-c", IN_A_NEW_PROCESS, stock, patterned, json.dumps(settings)],
        env=os.environ | {"VLLM_PLUGINS": "cpu_shim"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    said = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
    assert "these weights need their attention pattern" in said["REFUSED"]
    assert said["BACKENDS"] == str(["vllm"] * 4)
    loaded = said["LOADED"].split()
    heavy = (
        "attnspec.dsl",
        "attnspec.backends",
        "attnspec.runtime",
        "attnspec.analysis",
        "attnspec.hf",
        "lark",
    )
    assert "attnspec.vllm.plugin" in loaded
    assert [name for name in loaded if name.startswith(heavy)] == []
