"""One rank of a bare TCP transfer, to check the fabric without the tool that it is there to test.

transfer.py SENDER_RANK SENDER_ADDRESS RECEIVER_RANK RECEIVER_ADDRESS prints the receiver's Mbit/s, or 0.
"""

import socket
import sys
import time
from contextlib import suppress

from mpi4py import MPI

SIZE = 3_000_000
PORT = 5000


def send(source, target):
    with suppress(OSError), socket.create_connection((target, PORT), 2, (source, 0)) as connection:
        connection.sendall(bytes(SIZE))


def receive(server):
    server.settimeout(2)
    with suppress(TimeoutError), server.accept()[0] as connection:
        connection.recv(SIZE // 10, socket.MSG_WAITALL)  # past the shaper's burst
        start = time.perf_counter()
        count = len(connection.recv(SIZE, socket.MSG_WAITALL))
        return count * 8e-6 / (time.perf_counter() - start)
    return 0


if __name__ == "__main__":
    sender, source, receiver, target = sys.argv[1:]
    rank = str(MPI.COMM_WORLD.rank)
    server = socket.create_server((target, PORT)) if rank == receiver else None
    MPI.COMM_WORLD.barrier()
    if rank == sender:
        send(source, target)
    elif server:
        print(receive(server))
    request = MPI.COMM_WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.01)
