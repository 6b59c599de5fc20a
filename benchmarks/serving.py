"""Serve a fitted pattern in vLLM beside `global`, and check its tokens: `python -m benchmarks.serving`.

It needs the environment of `make vllm`. For each pattern it starts `vllm serve` on 127.0.0.1. One request
reads a long document, and then 16 clients at once each continue that document after some text of their own.
It exits with 1 if a token differs from that of `attnspec.hf`, or the pattern fits under 3 times the requests.
"""

import argparse
import json
import re
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnspec
import attnspec.hf
from benchmarks.local_vllm import Server, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATTERN = Path(__file__).with_name("smollm2_8k.attn")
CLIENTS = 16
MEMORY = 2**30
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = [
    "--dtype=float32",  # in 16 bits, rounding alone would change some tokens
    f"--kv-cache-memory-bytes={MEMORY}",
    "--block-size=16",
    "--max-num-batched-tokens=256",
    f"--max-num-seqs={CLIENTS}",
    *(["--enforce-eager"] if DEVICE == "cpu" else []),
]


class Run(NamedTuple):
    capacity: float  # the requests that fit, as vLLM counts them
    held: float  # the most bytes that the document was seen to hold
    prefill: float  # tokens a second
    decoding: float  # tokens a second, over all clients
    answers: list[list[int]]


def held_bytes(server: Server) -> float:
    (share,) = re.findall(r"^vllm:kv_cache_usage_perc\S* (\S+)$", server.get("/metrics"), re.MULTILINE)
    return float(share) * MEMORY


def measure(file: Path, document: list[int], endings: list[list[int]], tokens: int, length: int) -> Run:
    pattern = "--additional-config=" + json.dumps({"attnspec": str(file)})
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(MODEL, Path(folder, "log"), pattern, f"--max-model-len={length}", *OPTIONS) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        server.complete(endings[0], 2)  # the first calls are slow

        start = time.perf_counter()
        reading = clients.submit(server.complete, document, 1)
        held = 0.0
        while wait([reading], timeout=0.25).not_done:
            held = max(held, held_bytes(server))
        reading.result()
        prefill = len(document) / (time.perf_counter() - start)

        start = time.perf_counter()
        choices = list(clients.map(lambda ending: server.complete(document + ending, tokens), endings))
        decoding = CLIENTS * tokens / (time.perf_counter() - start)
        return Run(server.capacity, held, prefill, decoding, [choice["token_ids"] for choice in choices])


@torch.no_grad()
def count_same(document: list[int], endings: list[list[int]], answers: list[list[int]]) -> int:
    """Returns how many of the answers' tokens are those that `attnspec.hf` would choose in their place."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    attnspec.hf.apply(model, attnspec.load(PATTERN))
    cache = attnspec.hf.new_cache(model, rollback=len(endings[0]) + len(answers[0]))
    model(torch.tensor([document], device=DEVICE), cache=cache, logits_to_keep=1)
    same = 0
    for ending, answer in zip(endings, answers, strict=True):
        ids = torch.tensor([ending + answer[:-1]], device=DEVICE)
        logits = model(ids, cache=cache, logits_to_keep=len(answer)).logits[0]
        same += int((logits.argmax(-1).cpu() == torch.tensor(answer)).sum())
        cache.crop(-ids.shape[1])
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq", type=int, default=8192, help="tokens of each request, with its answer")
    parser.add_argument("--own", type=int, default=8, help="tokens of each client's own text")
    parser.add_argument("--tokens", type=int, default=56, help="tokens of each answer")
    arguments = parser.parse_args()
    own, tokens = arguments.own, arguments.tokens
    shared = arguments.seq - own - tokens
    if min(own, tokens, shared) < 1:
        parser.error("expected --own and --tokens of 1 or more, and together less than --seq")

    # The pattern was not fitted on this text.
    sources = sorted(Path(sysconfig.get_path("stdlib"), "email").glob("*.py"))
    text = "".join(source.read_text(encoding="utf-8") for source in sources)
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    document = ids[:shared]
    starts = [shared + client * (len(ids) - shared - own) // CLIENTS for client in range(CLIENTS)]
    endings = [ids[start : start + own] for start in starts]

    runs = {}
    print("| Pattern | Requests in 1 GiB | Held by one, MiB | Prefill, tokens/s | Decoding, tokens/s |")
    with tempfile.TemporaryDirectory() as folder:
        everything = Path(folder, "global")
        everything.write_text("global")
        for file in everything, PATTERN:
            run = runs[file] = measure(file, document, endings, tokens, arguments.seq)
            figures = f"{run.capacity:.2f} | {run.held / 2**20:.0f} | {run.prefill:.0f} | {run.decoding:.1f}"
            print(f"| `{file.name}` | {figures} |", flush=True)
    gain = runs[PATTERN].capacity / runs[everything].capacity
    same = count_same(document, endings, runs[PATTERN].answers)
    print(f"{gain:.2f} times the requests. {same} of {CLIENTS * tokens} tokens are those of attnspec.hf.")
    return int(gain < 3 or same < CLIENTS * tokens)


if __name__ == "__main__":
    sys.exit(main())
