"""Numbers a sharded stack's calls, so that ranks can check that they run backward passes in one order.

A backward pass normally goes by the number of its forward call. Reentrant activation checkpointing hides that
number: it calls the layer again during backward, and differentiates the new call, whose fresh number is the
same on all ranks whichever micro-batch they are at. So ranks also compare which earlier call is run again.
"""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from operator import attrgetter
from typing import NamedTuple

import torch

_MOST_CALLS = 2**16  # that are remembered; far fewer await a backward pass, even in a deep pipeline


class _FirstRun(NamedTuple):
    """A call that was made inside a reentrant checkpoint."""

    next_node: int  # autograd's count of its nodes at that time, which may differ between ranks
    number: int  # of the call, which is the same on all ranks


class CallLog:
    """Counts calls, and finds the one that a checkpoint is running again.

    Autograd numbers its nodes as it makes them, and makes a reentrant checkpoint's node just before it runs
    the checkpoint's body. So that body's first call is the first one that was logged after the node.
    """

    def __init__(self) -> None:
        self.count = 0
        self._first_runs: deque[_FirstRun] = deque(maxlen=_MOST_CALLS)
        self._thread: threading.Thread | None = None  # the one that made those calls
        self._backward_pass: int | None = None  # the outermost one that is running calls again

    def add(self) -> int:
        """Logs a call that the ranks have agreed on, and returns its number."""
        self.count += 1
        if torch._C._current_autograd_node() is None:
            self._end_backward_pass()  # one that raised has not said so itself
            # Torch turns off forward-mode gradients inside an `autograd.Function`, such as a checkpoint.
            if not torch._C._is_fwd_grad_enabled():
                self._add_first_run()
        elif self._backward_pass is None:
            self._backward_pass = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward_pass)
        return self.count

    def being_run_again(self) -> int | None:
        """Returns the number of the first call of the reentrant checkpoint whose backward runs, if any."""
        node = torch._C._current_autograd_node()
        if node is None:
            return None
        # A checkpoint inside another has a backward pass of its own. Its node may have been numbered by
        # another thread, and the outer checkpoint has been compared already.
        if self._backward_pass not in (None, torch._C._current_graph_task_id()):
            return None
        index = bisect_right(self._first_runs, node._sequence_nr(), key=attrgetter("next_node"))
        return self._first_runs[index].number if index < len(self._first_runs) else None

    def _add_first_run(self) -> None:
        if threading.current_thread() is not self._thread:  # each thread numbers its nodes from 0
            self._thread = threading.current_thread()
            self._first_runs.clear()
        self._first_runs.append(_FirstRun(torch.autograd._get_sequence_nr(), self.count))

    def _end_backward_pass(self) -> None:
        self._backward_pass = None
