"""The peers that the operator listed. A request names an address, but only one of these is ever called."""

import ipaddress
import socket
import time
from contextlib import AbstractContextManager, suppress

from spillgate.engine.remote import wire
from spillgate.engine.remote.config import Address, TransferConfig

_REMEMBERED = 1.0  # seconds for which the addresses behind the names are taken to be the same


class Peers:
    """Any thread but the engine's may call: resolving a name can take long."""

    def __init__(self, config: TransferConfig) -> None:
        self._listed, self._secret = config.peers, config.secret
        self._resolved: tuple[float, set[Address]] = 0, set()

    def call(
        self, address: Address, message: wire.Message
    ) -> AbstractContextManager[tuple[wire.Message, wire.Channel]]:
        address = _plain(address[0]), address[1]
        if address not in self._listed and address not in self._addresses():
            raise wire.TransferError('is not among the "peers" of --kv-transfer-config')
        return wire.call(address, self._secret, message)

    def _addresses(self) -> set[Address]:
        """A listed name stands for all its addresses, as that of a headless Service does for its pods."""
        until, addresses = self._resolved
        if time.monotonic() > until:
            addresses = set()
            for host, port in self._listed:
                with suppress(OSError, UnicodeError):
                    addresses |= {(_plain(str(found[4][0])), port) for found in socket.getaddrinfo(host, port)}
            self._resolved = time.monotonic() + _REMEMBERED, addresses
        return addresses


def _plain(host: str) -> str:
    """One spelling for each address."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower()
    return str(getattr(address, "ipv4_mapped", None) or address)
