"""Triton's interpreter, in a process of its own.

It is switched on by a variable that Triton reads at import, for good. The caller's process must not change.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from attnspec.testing.checks.subject import Subject
from attnspec.testing.runner.execution import run_tasks
from attnspec.testing.runner.report import Outcome
from attnspec.testing.runner.tasks import Task

SUBJECT = Subject("triton", torch.device("cpu"))


@contextmanager
def started(tasks: Sequence[Task]) -> Iterator[Iterator[Outcome]]:
    """The tasks' outcomes. The process works from the start, while the caller does something else."""
    settings = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        pickle.dump(tasks, request)
        request.seek(0)
        streams = {"stdin": request, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, env=os.environ | settings, **streams) as child:  # type: ignore[call-overload]

            def outcomes() -> Iterator[Outcome]:
                try:
                    for _ in tasks:
                        yield pickle.load(child.stdout)
                except EOFError:
                    status = child.wait()
                    log.seek(0)
                    said = log.read().decode(errors="replace")
                    raise RuntimeError(f"Triton's interpreter ended with status {status}:\n{said}") from None

            try:
                yield outcomes()
            finally:
                child.kill()


def serve() -> None:
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # so that nothing printed gets among the replies
        for outcome in run_tasks([SUBJECT], pickle.load(sys.stdin.buffer)):
            pickle.dump(outcome, replies)
            replies.flush()
