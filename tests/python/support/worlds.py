"""Ranks that start once, on loopback, and then run whatever functions the tests give them."""

import datetime
import multiprocessing.connection
import pickle
import time
import traceback

import torch
import torch.distributed as dist

_SECONDS = 120


def _serve(connection, rank, ranks, backend, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, ranks, rank)
    while (task := connection.recv()) is not None:
        try:
            reply = task[0](*task[1:]), None
        except BaseException:  # pytest's failures are no Exception
            reply = None, traceback.format_exc()
        connection.send_bytes(pickle.dumps(reply))  # `send` would leave tensors in shared memory
    dist.destroy_process_group()


class World:
    """A failure ends the ranks, which may be stuck or out of step. The next run starts new ones."""

    def __init__(self, ranks, tmp_path_factory, backend="gloo", uses_gpu=False):
        self.ranks, self._folders, self._backend = ranks, tmp_path_factory, backend
        # The fork server imports PyTorch once for all ranks, and unlike this process has started no threads.
        self._context = multiprocessing.get_context("spawn" if uses_gpu else "forkserver")
        self._context.set_forkserver_preload(["pytest", "tilewise._mask_mods"])
        self._processes, self._connections = [], []

    def run(self, function, *arguments):
        """What each rank returns."""
        if not self._processes:
            self._start()
        try:
            for connection in self._connections:
                connection.send((function, *arguments))
            return self._collect()
        except BaseException:
            self._kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self._connections:
            connection.send(None)
        for process in self._processes:
            process.join(_SECONDS)
        self._kill()

    def _start(self):
        store = self._folders.mktemp("world") / "store"
        for rank in range(self.ranks):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, rank, self.ranks, self._backend, store))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _collect(self):
        results, deadline = {}, time.monotonic() + _SECONDS
        while waiting := [connection for connection in self._connections if connection not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self._connections.index(connection) for connection in waiting]} hang"
            for connection in ready:
                results[connection], failure = pickle.loads(connection.recv_bytes())
                assert failure is None, f"on rank {self._connections.index(connection)}:\n{failure}"
        return [results[connection] for connection in self._connections]

    def _kill(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []
