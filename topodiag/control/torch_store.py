"""Control over the key-value store that torchrun provides, with messages as JSON. It needs no MPI."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import numpy as np

from topodiag.control import exit_monitor
from topodiag.control.deadline import Deadline, exit_after
from topodiag.control.launcher import launcher_rank, launcher_size
from topodiag.errors import Exit, InputError

_FOR_EVER = timedelta(days=20)
"""As long as the store can wait: it counts milliseconds in a C int. Deadlines are the runner's business."""
_LOOK_FOR_ABORT_S = 0.5
_ABORT, _TICKETS, _LEFT = "abort", "tickets", "left"
_END = b"end"


class Codec:
    """Messages as JSON, since anyone may write to the store. Decoding one builds data and runs no code.

    It takes plain values, an `InputError`, and the listed dataclasses and named tuples, as `[tag, *parts]`.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = {cls.__name__: cls for cls in classes}

    def encode(self, message: Any) -> bytes:
        """Raise TypeError for a value of a class that is not listed."""
        return json.dumps(self._pack(message), separators=(",", ":")).encode()

    def decode(self, data: bytes) -> Any:
        """Raise ValueError for anything that `encode` could not have written."""
        try:
            return self._unpack(json.loads(data))
        except (TypeError, LookupError, RecursionError) as error:
            raise ValueError("not a message") from error

    def _pack(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, np.generic):
            return self._pack(value.item())
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if isinstance(value, InputError):
            return ["InputError", value.problem, value.remedy, value.file and str(value.file), value.line]
        if isinstance(value, Mapping):
            return ["dict", *map(self._pack, value.items())]
        if kind not in (list, tuple) and self._classes.get(kind.__name__) is not kind:
            raise TypeError(f"{kind.__qualname__} is not among the classes that messages may hold")
        parts = [getattr(value, field.name) for field in fields(value)] if is_dataclass(value) else value
        return [kind.__name__, *map(self._pack, parts)]

    def _unpack(self, packed: Any) -> Any:
        if not isinstance(packed, list):
            return packed
        tag, parts = packed[0], [self._unpack(part) for part in packed[1:]]
        if collection := {"list": list, "tuple": tuple, "dict": dict}.get(tag):
            return collection(parts)
        builders: dict[str, Any] = {"bytes": bytes.fromhex, "range": range, "InputError": InputError}
        return (builders.get(tag) or self._classes[tag])(*parts)


class TorchStoreControl:
    """Numbered keys as mailboxes. Every call of the store may block, so two threads make them all."""

    interface: str | None = None
    remedy = "check that every host reaches torchrun's --rdzv-endpoint over the management network"

    def __init__(self, timeout_s: float, codec: Codec) -> None:
        self._codec = codec
        self.rank, self.size = launcher_rank(), launcher_size()
        message = (
            f"torchrun's store on {os.environ.get('MASTER_ADDR')} did not answer within {timeout_s:g} s, "
            f"so nothing was measured; {self.remedy}"
        )
        with exit_after(timeout_s, Exit.INCOMPLETE, "" if self.rank else message):
            torch = _load()
            self._writing, self._reading = _connect(torch, self.rank), _connect(torch, None)
        self.description = f"torchrun {torch.__version__}"
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._arrivals: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self._n_queued = self._n_done = self._n_received = 0
        self._n_sent = [0] * (self.size if self.rank == 0 else 0)
        self._closing = threading.Event()
        loops = (self._write, self._read_orders if self.rank else self._read_replies)
        self._threads = [threading.Thread(target=self._guard, args=(loop,), daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def send(self, rank: int, message: Any) -> None:
        """Start sending a message."""
        store, data = self._writing, self._codec.encode((self.rank, message))
        if rank == 0:
            self._queue(lambda: store.set(f"0/{store.add(_TICKETS, 1)}", data))
        else:
            self._n_sent[rank] += 1
            key = f"{rank}/{self._n_sent[rank]}"
            self._queue(lambda: store.set(key, data))

    def flushed(self) -> bool:
        """Tell whether all messages have left."""
        return self._n_done == self._n_queued

    def poll(self) -> tuple[int, Any] | None:
        """Return the next message that has arrived, after its sender's rank."""
        try:
            return self._arrivals.get_nowait()
        except Empty:
            return None

    def close(self, status: int, timeout_s: float) -> None:
        """Leave, rank 0 last because the store may go with it; if that takes too long, exit with `status`."""
        store = self._writing
        self._closing.set()
        with exit_after(timeout_s, status):
            if self.rank:
                self._queue(lambda: store.set(f"{self.rank}/{self._n_received + 1}", _END))
                self._threads[1].join()
                self._queue(lambda: store.add(_LEFT, 1))
            else:
                self._queue(
                    lambda: Deadline(timeout_s).wait_for(lambda: store.add(_LEFT, 0) == self.size - 1)
                )
            self._tasks.put(None)
            for thread in self._threads:
                thread.join()

    def abort(self, status: int) -> NoReturn:
        """End every rank now. torchrun would end only this host's, and by a signal that they outlive."""
        self._closing.set()
        self._queue(lambda: self._writing.set(_ABORT, str(int(status))))
        time.sleep(2 * _LOOK_FOR_ABORT_S)  # the store may go with this process
        os._exit(status)

    def _queue(self, task: Callable[[], object]) -> None:
        self._n_queued += 1
        self._tasks.put(task)

    def _write(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_LOOK_FOR_ABORT_S)
            except Empty:
                if self._writing.check([_ABORT]):
                    exit_monitor.dismiss()
                    os._exit(int(self._writing.get(_ABORT)))
                continue
            if task is None:
                return
            task()
            self._n_done += 1

    def _read_orders(self) -> None:
        while (data := self._take(f"{self.rank}/{self._n_received + 1}")) != _END:
            self._n_received += 1
            self._arrivals.put(self._codec.decode(data))

    def _read_replies(self) -> None:
        """Collect by ticket. A rank that stops between taking one and using it must not hold up the rest."""
        unused: list[int] = []
        issued, pause_s = 0, 0.0
        while not self._closing.wait(pause_s):
            before, issued = issued, self._reading.add(_TICKETS, 0)
            unused += range(before + 1, issued + 1)
            used = [ticket for ticket in unused if self._reading.check([f"0/{ticket}"])]
            for ticket in used:
                self._arrivals.put(self._codec.decode(self._take(f"0/{ticket}")))
            unused = sorted(set(unused).difference(used))
            pause_s = 0.0 if used else min(0.005, pause_s + 0.0005)

    def _take(self, key: str) -> bytes:
        data: bytes = self._reading.get(key)
        self._reading.delete_key(key)
        return data

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except (RuntimeError, ValueError) as error:  # PyTorch's, and the codec's
            if self._closing.is_set():
                return
            if isinstance(error, ValueError):
                problem = (
                    f"rank {self.rank} found something in torchrun's store that is not a message of ours"
                )
                print(f"topodiag: incomplete: {problem}", file=sys.stderr, flush=True)
            elif self.rank < 2:
                reason = str(error).partition("\n")[0]
                print(
                    f"topodiag: incomplete: torchrun's store is gone ({reason})", file=sys.stderr, flush=True
                )
            exit_monitor.dismiss()
            os._exit(Exit.INCOMPLETE)


def _load() -> Any:
    try:
        import torch.distributed
    except ImportError as error:
        problem = f"torchrun started this job, but PyTorch cannot be loaded ({error})"
        raise InputError(problem, "install topodiag's `torch` extra") from error
    return torch


def _connect(torch: Any, rank: int | None) -> Any:
    """Return a new connection to the store. Rank 0's first one serves it, unless torchrun does."""
    environ = os.environ
    serves = rank == 0 and environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = torch.distributed.TCPStore(
        environ["MASTER_ADDR"], int(environ["MASTER_PORT"]), is_master=serves, timeout=_FOR_EVER
    )
    # After a restart, torchrun's own store still holds the last attempt's keys.
    return torch.distributed.PrefixStore(f"topodiag/{environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
