import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE

from tests.hf import models


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def tokenizer():
    """With a token for each byte."""
    bytes_ = Tokenizer(BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytes_.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tf.PreTrainedTokenizerFast(tokenizer_object=bytes_)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("evaluation")
    torch.manual_seed(0)
    config = tf.LlamaConfig(**models.GROUPED | {"vocab_size": 256}, initializer_range=0.2)
    tf.LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    tf.GPT2Config().save_pretrained(folder / "gpt2")
    tokenizer.save_pretrained(folder / "gpt2")
    tf.BertConfig().save_pretrained(folder / "bert")
    (folder / "text.py").write_text(models.SOURCE)
    (folder / "$_narrow[i]$.attn").write_text("let w = 64; local(w)")
    (folder / "empty").mkdir()
    return folder
