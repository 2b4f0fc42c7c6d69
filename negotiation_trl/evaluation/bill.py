"""What an evaluation has asked of servers, over all the calls that it took."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..games.rules import Role
from ..players.usage import COUNTS
from ..storage.formats import Record

if TYPE_CHECKING:
    from ..players.remote import RemotePlayer


class Bill:
    def __init__(self, servers: Mapping[Role, "RemotePlayer"], before: Record) -> None:
        self._servers, self._before = servers, before
        for role, server in servers.items():
            server.usage.carry_on_from({name: before.get(role, {}).get(name, 0) for name in COUNTS})

    def so_far(self) -> Record:
        """By role. It names the fields that a server refused, since `settings` has them as they were asked for."""
        bill: Record = {}
        for role, server in self._servers.items():
            server.usage.wait_for_answers()
            dropped = {*self._before.get(role, {}).get("dropped_fields", []), *server.fields.dropped}
            bill[role] = {**server.usage.total(), "dropped_fields": sorted(dropped)}
        return bill
