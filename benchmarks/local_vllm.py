"""Runs vLLM's OpenAI server on this machine alone, for `serving.py` and the tests."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

HOST = "127.0.0.1"
# Without these, vLLM looks for its address by a socket to the outside, and reports its use.
LOCAL_ONLY = {
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_SECONDS = 900  # to start, and to answer
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    url: str
    log: Path

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path, timeout=_SECONDS) as response:
            return response.read().decode()

    def complete(self, prompt: list[int], tokens: int) -> dict[str, Any]:
        """Returns the choice of `/v1/completions`, with so many greedy `token_ids` and their `logprobs`."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with _DIRECT.open(request, timeout=_SECONDS) as response:
            return json.load(response)["choices"][0]

    @property
    def capacity(self) -> float:
        """How many of the longest requests fit, as vLLM logs it."""
        return float(re.findall(r"Maximum concurrency for .* request: ([\d.]+)x", self.log.read_text())[0])


@contextmanager
def serving(model: str | Path, log: Path, *options: object) -> Iterator[Server]:
    """Runs `vllm serve` with those options for as long as the block does."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        model,
        "--host",
        HOST,
        "--port",
        port,
        *options,
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | LOCAL_ONLY,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        server = Server(f"http://{HOST}:{port}", log)
        deadline = time.monotonic() + _SECONDS
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"vllm serve did not start:\n{log.read_text()[-6000:]}")
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the engine's processes too


def _is_ready(server: Server) -> bool:
    try:
        server.get("/health")
    except OSError:
        return False
    return True
