"""`attnspec doctor`: what this machine has, and a few calls on each device that are held to the reference.

Each step returns a line of text, or raises, and becomes a `Finding` that the command prints.
Compiling takes most of the time on a GPU. So the checks share their sizes, and most share their kernels.
"""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.utils import collect_env

from attnspec.analysis.wording import counted
from attnspec.backends import registry
from attnspec.backends.cpu import backend as cpu
from attnspec.backends.triton import tuning, winners
from attnspec.dsl import as_layer
from attnspec.module import Stack, compile
from attnspec.runtime import plans
from attnspec.testing.case import Case
from attnspec.testing.comparison import Difference, Expected, check_numbers
from attnspec.testing.subject import DTYPES, SampleCall, Subject

_WINDOW = "local(100)"  # it runs the same compiled kernels as plain causal attention
_SCORE = "input table; local(100) with score = qk + table[h, i - j]"
_CASE = Case(300, heads=4, kv_heads=2, head_dim=64, value_dim=64, seed=1)
_STEPS = 4
_USUAL_DTYPES = {"cuda": "bfloat16"}
# Only these are shown: others may hold secrets, and the output is meant to be pasted in public.
_VARIABLES = (
    "ATTNSPEC_TUNING_DIR",
    "CC",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_CACHE_DIR",
    "TRITON_INTERPRET",
    "TRITON_PTXAS_PATH",
)


@dataclass(frozen=True)
class Finding:
    """A fact about the machine, or the result of a check."""

    name: str
    ok: bool
    text: str  # what was found, or how it failed
    seconds: float


def examine() -> Iterator[Finding]:
    """Yields each finding as soon as it is made. A step that raises is a failure, and the rest still run."""
    yield _attempt("environment", _environment)
    yield _attempt("torch's build", _torch_build)
    models: set[str] = set()
    for device in devices():
        target = _Target(device)
        description = _attempt(str(device), target.describe)
        yield description
        choice = _attempt(f"{device} backend", target.choose_backend)
        yield choice
        if not (description.ok and choice.ok):
            continue
        # Each further GPU of one model runs the same code, so one check shows that it works.
        checks = target.checks()[: 1 if description.text in models else None]
        models.add(description.text)
        for name, check in checks:
            yield _attempt(f"{device} {name}", partial(target.run, check))


def devices() -> list[torch.device]:
    """Returns the CPU, and then each device of this machine's accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [torch.device("cpu")]
    count = torch.accelerator.device_count()
    return [torch.device("cpu"), *(torch.device(accelerator.type, index) for index in range(count))]


def _attempt(name: str, step: Callable[[], str]) -> Finding:
    start = time.perf_counter()
    try:
        ok, text = True, step()
    except Difference as difference:
        ok, text = False, str(difference)
    except Exception:
        ok, text = False, traceback.format_exc().rstrip()
    return Finding(name, ok, text, time.perf_counter() - start)


def _environment() -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ) or "as usual"


def _torch_build() -> str:
    if torch.version.hip:
        return f"{torch.__version__}, ROCm {torch.version.hip}"
    if not torch.version.cuda:
        return f"{torch.__version__}, without CUDA"
    cudnn = torch.backends.cudnn.version()
    driver = collect_env.get_nvidia_driver_version(collect_env.run) or "not found"
    return f"{torch.__version__}, CUDA {torch.version.cuda}, cuDNN {cudnn}, NVIDIA driver {driver}"


class _Target:
    """One device, and the checks that suit it. Each check raises if it fails, and else says what it saw."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.case = replace(_CASE, dtype=_USUAL_DTYPES.get(device.type, "float32"))
        self.backend = ""

    def describe(self) -> str:
        """Returns what the device is. GPUs of one model give the same text."""
        if self.device.type == "cpu":
            kernel = cpu.instruction_set or "absent"
            return f"{counted(torch.get_num_threads(), 'thread')}, the cpu kernel: {kernel}"
        if self.device.type != "cuda":
            return self.device.type
        gpu = torch.cuda.get_device_properties(self.device)
        return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"

    def choose_backend(self) -> str:
        """Takes the backend of `auto` for the checks. Returns its name, and why if it is a slow one."""
        dtype = DTYPES[self.case.dtype]
        self.backend = registry.fastest(self.device, dtype, self.case.head_dim)
        best = registry.FASTEST.get(self.device.type, self.backend)
        if best != self.backend:
            return (
                f"{self.backend}, which is slower than {best}: {registry.refusal(best, self.device, dtype)}"
            )
        return self.backend

    def checks(self) -> list[tuple[str, Callable[[], str]]]:
        checks = [
            ("training", self.training),
            ("score", self.score),
            ("decoding", self.decoding),
        ]
        if self.backend == "triton":
            checks += [
                ("two streams", self.streams),
                ("CUDA graph of a call", self.captured_call),
                ("CUDA graph of a step", self.captured_steps),
                ("tuning", self.stored_winners),
            ]
        return [*checks, ("SDPA", self.hand_over)]

    def run(self, check: Callable[[], str]) -> str:
        """Runs the check with this device as the current one."""
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            return check()

    def training(self) -> str:
        case = replace(self.case, padding=((0, 0, 7),), documents=((0, self.case.length // 2),))
        self._compare(self._window()[0], case=case, gradients=True)
        return "output and gradients, with padding and documents"

    def score(self) -> str:
        self._compare(compile(_SCORE, backend=self.backend)[0], _SCORE)
        return "output, with a table of biases"

    def decoding(self) -> str:
        stack = self._window()

        def attend(*qkv: Tensor) -> Tensor:
            cache = stack.new_cache()
            return torch.cat([stack[0](*chunk, cache=cache) for chunk in _prompt_and_steps(qkv)], dim=2)

        self._compare(attend)
        return f"a prompt and {_STEPS} steps"

    def hand_over(self) -> str:
        """Checks plain causal attention under `auto`, which may hand it to SDPA."""
        # The cpu kernel does not take float64, so in that dtype SDPA is sure to get the call.
        case = replace(self.case, dtype="float64") if self.backend == "cpu" else self.case
        layer = compile("global")[0]
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and its end
        with torch.autograd.profiler.profile() as profile:
            self._compare(layer, "global", case, gradients=True)
        names = {event.name for event in profile.function_events}
        prefix = "aten::_scaled_dot_product_"
        kernels = sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))

        # SDPA spreads an infinity to the queries before it, so our kernels must take over.
        call = SampleCall.of(as_layer("global"), case)
        call.v[:, :, -1] = torch.inf
        out = layer(*(tensor.to(self.device) for tensor in (call.q, call.k, call.v)))
        if not out[:, :, :-1].isfinite().all():
            raise Difference("values", "an infinity in the last token's value reaches earlier queries")
        taker = f"torch's {', '.join(kernels)}" if kernels else "our own kernels"
        return f"plain causal attention in {case.dtype} runs on {taker}"

    def streams(self) -> str:
        layer = self._window()[0]

        def attend(*qkv: Tensor) -> Tensor:
            plans.clear()  # so that the side stream sends the plan's tables, and the other reads them at once
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                aside = layer(*qkv)
            here = layer(*qkv)
            side.synchronize()
            if not torch.equal(aside, here):
                raise Difference("values", "the two streams give different outputs")
            return here

        self._compare(attend)
        return "a plan made on one stream serves another"

    def captured_call(self) -> str:
        layer = self._window()[0]

        def attend(*qkv: Tensor) -> Tensor:
            static = [torch.zeros_like(tensor) for tensor in qkv]
            layer(*static)  # plans and compiles
            replay = _capture(layer, static)
            return replay(qkv)

        self._compare(attend)
        return "replayed on new tensors"

    def captured_steps(self) -> str:
        stack = self._window()

        def attend(*qkv: Tensor) -> Tensor:
            cache = stack.new_cache()
            layer = partial(stack[0], cache=cache)
            prompt, first, *steps = _prompt_and_steps(qkv)
            outputs = [layer(*prompt)]
            cache.reserve(_STEPS)
            outputs.append(layer(*first))  # compiles
            replay = _capture(layer, [torch.zeros_like(tensor) for tensor in first])
            return torch.cat([*outputs, *map(replay, steps)], dim=2)

        self._compare(attend)
        return f"replayed for {_STEPS - 1} tokens"

    def stored_winners(self) -> str:
        path = winners.path_for(tuning.describe(self.device))
        try:
            count = sum(map(len, winners.read(path).values()))
        except ValueError as error:
            raise Difference("tuning", f"{error}. Delete it, or run `attnspec tune`") from None
        return f"{count} stored in {path}" if count else "built-in tile shapes; `attnspec tune` times them"

    def _window(self) -> Stack:
        return compile(_WINDOW, backend=self.backend)

    def _compare(
        self,
        attend: Callable[..., Tensor],
        text: str = _WINDOW,
        case: Case | None = None,
        gradients: bool = False,
    ) -> None:
        """Raises `Difference` unless `attend` gives the reference's results for the pattern in `text`."""
        expected = Expected(SampleCall.of(as_layer(text), case or self.case), gradients=gradients, lse=False)
        check_numbers(Subject(self.backend, self.device, attend), expected)


def _prompt_and_steps(qkv: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    """Returns q, k and v for a prompt, and then for each of the last few tokens."""
    sizes = [_CASE.length - _STEPS, *[1] * _STEPS]
    return list(zip(*([chunk.contiguous() for chunk in x.split(sizes, dim=2)] for x in qkv), strict=True))


def _capture(layer: Callable[..., Tensor], static: list[Tensor]) -> Callable[[tuple[Tensor, ...]], Tensor]:
    """Captures a call on the `static` tensors. Returns a function that replays it on other values."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # torch's own stream may be on another GPU
        out = layer(*static)

    def replay(qkv: tuple[Tensor, ...]) -> Tensor:
        for target, source in zip(static, qkv, strict=True):
            target.copy_(source)
        graph.replay()
        return out.clone()

    return replay
