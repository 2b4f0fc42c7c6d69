"""Plays one real turn against a server, to show before a run what a list of models cannot."""

from dataclasses import dataclass, replace

from ..errors import InputError
from ..games.environment import GameEnvironment
from ..games.rules import OTHER
from ..games.setup import GameSetup
from ..games.splits import Scenario
from ..players.manner import Manner
from ..players.remote import RemotePlayer
from ..protocols import Conversation, Interruption, Reply, Request
from ..rollout.episodes import Episode, play

SHOWN = 160  # characters, from the end, where the action is


@dataclass
class _Once:
    server: RemotePlayer
    given: Reply | None = None

    async def reply(self, request: Request) -> Reply:
        if self.given:
            raise Interruption
        self.given = self.server.try_out(request)
        return self.given


class _Declines:
    async def reply(self, request: Request) -> Reply:
        return Reply("Action: [REJECT]")


def first_turn(server: RemotePlayer, game: GameSetup, scenario: Scenario, manner: Manner) -> list[list[str]]:
    """Rows for the dry run's table. A script takes the policy's side."""
    once, role = _Once(server), game.rules.role
    environment = GameEnvironment(replace(game, own_reward=None), scenario, manner.seat(once, game), seed=0)
    play([Episode(environment, Conversation(game.script("scripted", role) if game.has_legal else _Declines(), seed=0))])
    if not once.given:
        return []
    if once.given.truncated:
        raise InputError(
            f"The reply of {server.url} was cut off at {server.fields.max_tokens} tokens. Raise `max_tokens` in "
            "`opponent`: a reasoning model needs thousands."
        )
    valid = any(side == OTHER[role] for side, _ in environment.result.public)
    used = server.usage.total()
    return [
        ["  its first reply", " ".join(once.given.text.split())[-SHOWN:]],
        ["  which is", "valid" if valid else "not valid, and would be asked for again"],
        ["  and took", f"{used['prompt_tokens']} prompt and {used['completion_tokens']} completion tokens"],
    ]
