"""CUDA graphs and torch's sync debug mode on a GPU, and stand-ins for them where there is none."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.backends.triton.calls import DEVICE, kernel_class

aten = torch.ops.aten


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("numpy", "tolist", "cpu", "__array__"), "it waits for the device"
        return function(*args, **kwargs or {})


def _waits(op, args):
    if op is aten.index.Tensor:  # only a mask leaves the result's shape open
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


class _Recorder(TorchDispatchMode):
    """Lists what a device would be sent. Unless it `runs`, memory that an op would write stays as it is."""

    def __init__(self, runs):
        super().__init__()
        self.runs, self.names, self.work = runs, [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not aten.lift_fresh.default, "it copies to the device"
        assert not _waits(op, args), "it waits for the device"
        run = partial(op, *args, **kwargs or {})
        if op.is_view or op is aten._unsafe_view.default:
            return run()
        if "empty" in op.__name__:  # later ops may index by it, to find the shapes of their results
            return run() if self.runs else run().zero_()
        self.names.append(op.overloadpacket.__name__)
        if op._schema.is_mutable:
            self.work.append(run)
            return run() if self.runs else args[0]
        results = run()
        self.work.append(lambda: torch._foreach_copy_(tree_leaves(results), tree_leaves(run())))
        return results

    def launch(self, run, kernel, *args, **kwargs):
        self.names.append(kernel.fn.__name__)
        self.work.append(partial(run, kernel, *args, **kwargs))
        if self.runs:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self.work[-1]()


@contextmanager
def _recording(captures):
    kernels = kernel_class()
    recorder, run = _Recorder(runs=not captures), kernels.run
    with (
        patch.object(torch.Tensor, "is_cpu", False, create=True),
        patch.object(torch.Tensor, "is_cuda", True, create=True),
        patch.object(torch.cuda, "is_current_stream_capturing", lambda: captures),
        patch.object(kernels, "run", lambda *args, **kwargs: recorder.launch(run, *args, **kwargs)),
        _NoReading(),
        recorder,
    ):
        yield recorder


@contextmanager
def never_waiting():
    """Raises at a synchronisation or an upload. Without a GPU, it also gives the names of the launches."""
    if DEVICE.type == "cpu":
        with _recording(captures=False) as recorder:
            yield recorder.names
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield None
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function):
    """Its results, and a function that writes them anew by running again what it sent to the device."""
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return function(), graph.replay
    with _recording(captures=True) as recorder:
        results = function()
    return results, lambda: [run() for run in recorder.work]


def warm_up(steps, new):
    """A step that compiles the kernels, and leaves the cache as it was."""
    with patch.object(torch.Tensor, "is_cpu", False, create=True):
        steps.call(steps.layer, new, cache=copy.deepcopy(steps.cache))


class Graph:
    """One step's. Each replay has new tokens, and is held to the reference."""

    def __init__(self, steps, room, count=1, **per_token):
        steps.cache.reserve(room)
        self.steps, self.count, self.given = steps, count, steps.tokens(count, **per_token)
        warm_up(steps, self.given)
        self.results, self._replay = capture(lambda: steps.call(steps.layer, self.given, cache=steps.cache))

    def replay(self, **per_token):
        new = self.steps.tokens(self.count, **per_token)
        for name, x in new.items():
            self.given[name].copy_(x)
        self._replay()
        self.steps.check(new, self.results)

    def gives_nan(self):
        self._replay()
        return all(x.isnan().all() for x in self.results)
