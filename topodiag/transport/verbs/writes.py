"""RDMA writes over the queue pairs to one peer: single ones, and a stream that keeps the link full.

A reliable write completes when the peer's NIC has acknowledged it, so the sender's completions time the link.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import addressof, sizeof
from typing import NamedTuple

import numpy as np

from topodiag.transport.verbs import abi
from topodiag.transport.verbs.objects import Memory, QueuePair

QUEUED_S = 0.01
"""How much work the NIC holds, so that it stays busy while this process waits for a CPU."""
_BATCHES = 8
"""That work is in this many chains of writes, or two for each queue pair. Each takes one call to post."""
_SMALLEST_BATCH_BYTES = 2**15
_LONGEST_WRITE_BYTES = 2**20
_USUAL_WRITE_BYTES = 2**16
_DEPTHS = (256, 4096)
_SPARE_REQUESTS = 4
"""Room in a queue for single writes."""
_NAP_SHARE = 0.002
"""Of the time so far, how long the sender sleeps between polls. The time is too long by at most as much."""
_SHORTEST_NAP_S = 50e-6
"""A sleep overruns by about this much."""


class Target(NamedTuple):
    """Memory at the peer."""

    address: int
    keys: Sequence[int]
    """One for each queue pair."""


def depth_for(gbytes_per_s: float) -> int:
    """Return how many writes a queue pair of this rate should hold."""
    return int(np.clip(QUEUED_S * gbytes_per_s * 1e9 / _USUAL_WRITE_BYTES, *_DEPTHS))


class Sender:
    """The queue pairs to one peer. Their completions are taken in the order of posting."""

    def __init__(self, queue_pairs: Sequence[QueuePair]) -> None:
        self.queue_pairs = queue_pairs
        self.n_posted = self.n_completed = 0
        self._waiting: deque[QueuePair] = deque()
        self._data = abi.ibv_sge()
        self._request = abi.ibv_send_wr(sg_list=addressof(self._data), num_sge=1)
        self._request.send_flags = abi.IBV_SEND_SIGNALED

    def target_in(self, memory: Memory, offset: int = 0) -> Target:
        """Return what the peer needs to write into our memory."""
        return Target(memory.address + offset, [memory.regions[pair.port].rkey for pair in self.queue_pairs])

    def aim(self, memory: Memory, target: Target, number: int = 0, notify: bool = True) -> None:
        """Set the memory and queue pair of the single writes to come. With `notify`, the peer is told."""
        self._aimed = self.queue_pairs[number], memory.address, target.address
        self._data.lkey, self._request.rkey = memory.regions[self._aimed[0].port].lkey, target.keys[number]
        self._request.opcode = abi.IBV_WR_RDMA_WRITE_WITH_IMM if notify else abi.IBV_WR_RDMA_WRITE

    def write(self, offset: int, length: int) -> None:
        """Post one write, to the same offset in the target."""
        queue_pair, source, target = self._aimed
        self._data.addr, self._data.length, self._request.remote_addr = (
            source + offset,
            length,
            target + offset,
        )
        self.post(queue_pair, addressof(self._request))

    def post(self, queue_pair: QueuePair, first_request: int) -> None:
        """Post a chain of writes, of which only the last is signalled."""
        queue_pair.post(first_request)
        self._waiting.append(queue_pair)
        self.n_posted += 1

    def collect(self) -> bool:
        """Take the completions that have come. Tell whether nothing is left to wait for."""
        waiting = self._waiting
        while waiting and waiting[0].has_sent():
            waiting.popleft()
            self.n_completed += 1
        return not waiting


class Stream:
    """Messages that rotate through a ring, from the start of our memory to the same places in a target.

    The queue pairs take equal turns, as NCCL's do, so that a slow path among them slows the whole flow.
    """

    def __init__(
        self,
        sender: Sender,
        memory: Memory,
        size_bytes: int,
        ring_bytes: int,
        n_messages: int,
        gbytes_per_s: float,
    ) -> None:
        """`gbytes_per_s` is the rate to expect, which sets how much is queued."""
        pairs = sender.queue_pairs
        self._sender, self._memory, self._size_bytes, self._ring_bytes = (
            sender,
            memory,
            size_bytes,
            ring_bytes,
        )
        self._window = max(_BATCHES, 2 * len(pairs))
        batch_bytes = max(_SMALLEST_BATCH_BYTES, int(QUEUED_S * gbytes_per_s * 1e9 / self._window))
        longest = min(_LONGEST_WRITE_BYTES, *(pair.longest_write_bytes for pair in pairs))
        self._write_bytes = min(size_bytes, longest, 1 << batch_bytes.bit_length() - 1)
        self._writes_in_a_message = math.ceil(size_bytes / self._write_bytes)
        self._n_timed = n_messages * self._writes_in_a_message
        room = (min(pair.depth for pair in pairs) - _SPARE_REQUESTS) // math.ceil(self._window / len(pairs))
        batch = max(1, min(batch_bytes // self._write_bytes, room, self._n_timed // len(pairs)))
        queued_s = self._window * batch * self._write_bytes / (gbytes_per_s * 1e9)
        self._longest_nap_s = min(QUEUED_S, queued_s) / 10

        # The last request ends the chain, so a shorter batch takes the end of the arrays.
        self._data, self._requests = np.zeros(batch, abi.ibv_sge), np.zeros(batch, abi.ibv_send_wr)
        self._places = self._requests.ctypes.data + sizeof(abi.ibv_send_wr) * np.arange(batch)
        self._requests["next"][:-1] = self._places[1:]
        self._requests["sg_list"] = self._data.ctypes.data + sizeof(abi.ibv_sge) * np.arange(batch)
        self._requests["num_sge"], self._requests["opcode"] = 1, abi.IBV_WR_RDMA_WRITE
        self._requests["send_flags"][-1] = abi.IBV_SEND_SIGNALED
        self._n_writes = self._n_batches = 0
        self._last_timed = math.inf

    def run(self, target: Target, padded: bool, give_up: Callable[[], bool]) -> float | None:
        """Return the seconds from the first post to the last message's completion; None if given up.

        If `padded`, further laps of the ring follow with no gap, for as long as `keep_up` is called.
        """
        self._target, self._padded, self._began = target, padded, time.perf_counter()
        self.keep_up(lambda: self._sender.n_completed >= self._last_timed or give_up())
        return time.perf_counter() - self._began if self._sender.n_completed >= self._last_timed else None

    def keep_up(self, stop: Callable[[], bool]) -> None:
        """Replace each batch that completes, until `stop`."""
        sender = self._sender
        while not stop():
            completed = sender.n_completed
            if sender.n_posted - completed < self._window and (
                self._padded or self._n_writes < self._n_timed
            ):
                self._post_batch()
                continue
            sender.collect()
            if sender.n_completed == completed:
                self._nap()

    def _post_batch(self) -> None:
        sender, first, count = self._sender, self._n_writes, len(self._requests)
        if first < self._n_timed:
            count = min(count, self._n_timed - first)
        message, part = np.divmod(np.arange(first, first + count), self._writes_in_a_message)
        within = part * self._write_bytes
        offsets = message * self._size_bytes % self._ring_bytes + within
        number = self._n_batches % len(sender.queue_pairs)
        queue_pair, data, requests = sender.queue_pairs[number], self._data[-count:], self._requests[-count:]
        data["addr"], data["lkey"] = (
            self._memory.address + offsets,
            self._memory.regions[queue_pair.port].lkey,
        )
        data["length"] = np.minimum(self._size_bytes - within, self._write_bytes)
        requests["remote_addr"], requests["rkey"] = self._target.address + offsets, self._target.keys[number]
        sender.post(queue_pair, int(self._places[-count]))
        self._n_writes, self._n_batches = first + count, self._n_batches + 1
        if self._n_writes == self._n_timed:
            self._last_timed = sender.n_posted

    def _nap(self) -> None:
        nap_s = min(_NAP_SHARE * (time.perf_counter() - self._began), self._longest_nap_s)
        if nap_s < _SHORTEST_NAP_S:
            os.sched_yield()
        else:
            time.sleep(nap_s)
