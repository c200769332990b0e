"""The error for a launch that would work without some of its hosts."""

from collections.abc import Iterable

from topodiag.errors import InputError


class UnfitHosts(InputError):
    """Some hosts cannot take part, such as for want of a GPU. A supervised burn-in goes on without them."""

    hosts: tuple[str, ...] = ()

    def on(self, hosts: Iterable[str]) -> "UnfitHosts":
        """Say which hosts, and return the error."""
        self.hosts = tuple(hosts)
        return self
