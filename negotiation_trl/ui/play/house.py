"""A player's side of one episode against a person. It says only what keeps the rules and its secrets."""

from dataclasses import replace

from ...games.environment import hear
from ...games.replies import talk_and_action
from ...games.rules import OTHER
from ...games.setup import GameSetup
from ...games.splits import Scenario
from ...games.state import State
from ...games.words import fit_to_say, is_only_talk
from ...hosting import run
from ...protocols import ContextFull, Conversation, Player, Reply, well_formed

DECLINE, LEAVE = "Action: [REJECT]", "Action: [QUIT]"


class House:
    def __init__(self, game: GameSetup, player: Player, scenario: Scenario, seed: int) -> None:
        """`game.rules.role` is the person's."""
        self._game, self.episode = game, game.begin(scenario)
        self._side = Conversation(player, seed, game.opening(OTHER[game.rules.role], scenario))

    def answer(self, heard: str | None) -> None:
        """Take the person's valid reply, if it is their move, and reply unless that has ended the episode."""
        # On copies, so that a server's failure changes nothing.
        episode, side = self.episode.copy(), replace(self._side, messages=list(self._side.messages))
        if heard is not None:
            hear(side.messages, episode.submit(well_formed(heard)))
        if episode.ending is None:
            episode.submit(self._speak(episode, side))
        self.episode, self._side = episode, side

    def _speak(self, episode: State, side: Conversation) -> str:
        """Its first reply that keeps the rules. Failing that, it declines."""
        for _ in range(episode.rules.seller_attempts):
            try:
                reply = run(side.ask(episode.view()))
            except ContextFull:
                return LEAVE
            if statement := None if reply.truncated else fit_to_say(reply.text, episode):
                said, talk, action = str(statement), statement.talk, statement.action
                if reply.written and not is_only_talk(talk, reply.written):  # its thought is in that alone
                    talk, said = "", f"Action: {action}"
                # Where its talk was withheld, it must not believe that it was heard.
                side.keep(reply if talk or not talk_and_action(reply.written or reply.text)[0] else Reply(said))
                return said
        side.keep(Reply(DECLINE))
        return DECLINE
