"""The models behind one port, and which of them a request is for."""

from collections.abc import Collection, Iterator, Sequence

from spillgate.server.serving.service import Service


class Models:
    """The first also holds the settings of the server as a whole."""

    def __init__(self, services: Sequence[Service]) -> None:
        self._services, self.first = services, services[0]

    def __iter__(self) -> Iterator[Service]:
        return iter(self._services)

    @property
    def by_name(self) -> dict[str, Service]:
        return {name: service for service in self for name in service.names}

    @property
    def choices(self) -> int:
        """That are open, of all models."""
        return sum(service.admission.choices for service in self)

    def default(self, tasks: Collection[str]) -> Service:
        """For a request that names none."""
        return next((service for task in tasks for service in self if service.info.task == task), self.first)
