"""Split prefill and decode. An engine has both sides, as it may take either role in any request."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from hashlib import sha256
from typing import Any, NamedTuple

from spillgate.engine.api import TransferStats
from spillgate.engine.errors import StartupError
from spillgate.engine.kv.copies import Copies
from spillgate.engine.remote.config import parse_transfer_config
from spillgate.engine.remote.holds import Holds
from spillgate.engine.remote.pulls import Pulls
from spillgate.engine.remote.wire import Listener


class Transfer(NamedTuple):
    holds: Holds
    pulls: Pulls
    port: int
    totals: TransferStats


class Port:
    """Claimed before the model is loaded, and opened after."""

    def __init__(self, given: dict[str, Any], copies: Copies, resources: ExitStack) -> None:
        self._config = config = parse_transfer_config(given)
        self._copies, self._resources = copies, resources
        self._listener = resources.enter_context(closing(Listener((config.kv_ip, config.kv_port), config.secret)))

    def open(self, identify: Callable[[], list[bytes]]) -> Transfer:
        """Waits for the weights' hashes: a server that cannot yet name its pages is of no use to a peer."""
        try:
            identities = identify()
        except OSError as error:
            raise StartupError(f"--kv-transfer-config: cannot hash the weights: {error}") from error
        identity, totals = sha256(b"".join(identities)).hexdigest(), TransferStats()
        holds = Holds(self._listener, identity, self._config.kv_lease_duration, totals)
        pulls = Pulls(self._config, identity, len(identities), self._copies, totals)
        self._resources.callback(pulls.close)
        return Transfer(holds, pulls, self._listener.port, totals)
