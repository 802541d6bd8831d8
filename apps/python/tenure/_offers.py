"""Hands the descriptors of shared tensors to the processes that unpickle them.

multiprocessing's own `DupFd` keeps a descriptor for each pickle, and cannot tell a receiver that a
pickle has been loaded before. Here all the pickles of one allocation share a descriptor.
"""

import itertools
import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError, current_process, reduction
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

from ._tenure import Tensor, Unavailable, UsageError


class Ticket(NamedTuple):
    """What a pickle carries. It can be exchanged for a descriptor once."""

    sender: Any  # The address of the sender's listener.
    number: int


@dataclass
class _Offer:
    tensor: Tensor  # Keeps another allocation from taking the address.
    address: int
    descriptor: int
    tickets: int = 0


class _Sender:
    """This process's offers. The first offer starts a thread that serves them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listener: Listener | None = None
        self._numbers = itertools.count()
        self._by_address: dict[int, _Offer] = {}
        self._by_ticket: dict[int, _Offer] = {}

    def offer(self, tensor: Tensor, address: int, descriptor: int) -> Ticket:
        with self._lock:
            if self._listener is None:
                self._listener = Listener(backlog=128, authkey=current_process().authkey)
                threading.Thread(target=self._serve, args=(self._listener,), daemon=True).start()
            if address not in self._by_address:
                self._by_address[address] = _Offer(tensor, address, os.dup(descriptor))
            ticket = Ticket(self._listener.address, next(self._numbers))
            offer = self._by_ticket[ticket.number] = self._by_address[address]
            offer.tickets += 1
            return ticket

    def close_inherited(self) -> None:
        """Closes the descriptors in a forked child, which inherits them but not the thread."""
        for offer in self._by_address.values():
            os.close(offer.descriptor)
        if self._listener is not None:
            self._listener.close()

    def _serve(self, listener: Listener) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            # A receiver that dies or has the wrong key must not end the service for the others.
            with suppress(OSError, EOFError, AuthenticationError), listener.accept() as receiver:
                self._answer(receiver)

    def _answer(self, receiver: "Connection[Any, Any]") -> None:
        number, process = receiver.recv()
        with self._lock:
            offer = self._by_ticket.pop(number, None)
        if offer is None:
            receiver.send(False)
            return
        try:
            receiver.send(True)
            reduction.send_handle(receiver, offer.descriptor, process)
        finally:
            with self._lock:
                offer.tickets -= 1
                if offer.tickets == 0:
                    os.close(self._by_address.pop(offer.address).descriptor)


_sender = _Sender()


def _start_afresh() -> None:
    global _sender
    inherited, _sender = _sender, _Sender()
    inherited.close_inherited()


os.register_at_fork(after_in_child=_start_afresh)


def offer(tensor: Tensor, address: int, descriptor: int) -> Ticket:
    """Offers the allocation of `tensor`, which begins at `address`. It copies `descriptor`."""
    return _sender.offer(tensor, address, descriptor)


def redeem(ticket: Ticket) -> int:
    """Gets the descriptor from the sender. The caller closes it."""
    try:
        with Client(ticket.sender, authkey=current_process().authkey) as sender:
            sender.send((ticket.number, os.getpid()))
            if sender.recv():
                return reduction.recv_handle(sender)
    except (FileNotFoundError, ConnectionError, EOFError) as error:
        raise Unavailable(
            "receive a tensor: the process that sent it has ended; keep the sender running until "
            "the tensor is received"
        ) from error
    raise UsageError(
        "receive a tensor: it has already been received from this pickle, which can be loaded only "
        "once; send the tensor again"
    )
