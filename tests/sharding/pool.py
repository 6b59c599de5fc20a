"""Four processes in a gloo group on loopback, started once, which run the functions that tests send."""

import multiprocessing
import os
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

MEMBERS = {1: [2], 2: [1, 3], 3: [1, 2, 3], 4: [0, 1, 2, 3]}  # so ranks in a group are not the global ones
TIMEOUT = 120  # seconds


class Pool:
    def __init__(self, tmp_path_factory):
        self._folders = tmp_path_factory
        self._processes, self._pipes = [], []

    def run(self, count, function, *arguments):
        """Each rank's result. A failure ends the processes, as they may be out of step."""
        if not self._processes:
            self._start()
        pipes, results = [self._pipes[rank] for rank in MEMBERS[count]], {}
        for pipe in pipes:
            pipe.send((count, function, arguments))
        while len(results) < count:
            ready = multiprocessing.connection.wait([x for x in pipes if x not in results], TIMEOUT)
            failure, result = ready[0].recv() if ready else ("the ranks hang", None)
            if failure:
                self.stop()
                pytest.fail(failure, pytrace=False)
            results[ready[0]] = result
        return [results[pipe] for pipe in pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context, store = multiprocessing.get_context("spawn"), self._folders.mktemp("ranks") / "store"
        for rank in range(4):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store.as_uri(), theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=TIMEOUT), world_size=4, rank=rank)
    groups = {count: None if count == 4 else dist.new_group(members) for count, members in MEMBERS.items()}
    while True:
        count, function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(groups[count], *arguments)))
        except BaseException:
            pipe.send((f"rank {rank}: {traceback.format_exc()}", None))
