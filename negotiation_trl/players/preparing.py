"""Makes a player from its spec in two steps, so that every check comes before any weights load."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

from ..errors import InputError
from ..games.prompts import Prompts
from ..games.rules import Role
from ..games.setup import GameSetup
from ..protocols import Player
from ..storage.formats import Record
from ..terminal import say_once
from .folders import weights_digest
from .manner import SETTINGS, Manner
from .own import OwnPlayer
from .spec import PlayerSpec

if TYPE_CHECKING:  # commands that load no model never import torch
    import torch

    from .local.chat import ChatFormat
    from .local.sampler import Weights

# Outside training: the paper's limit on a reply, and room for a prompt that holds several of them.
MAX_TOKENS, MAX_CONTEXT_LENGTH = 4000, 32_768


@dataclass(frozen=True)
class Side:
    """A role, and the settings of a model that plays it wherever its spec is silent."""

    role: Role
    temperature: float
    max_tokens: int
    max_context_length: int
    reasoning: str = "prompted"
    device: str | None = None
    token_tree: bool = True
    static_cache: bool = False
    in_a_game: bool = True  # where thinking that is cut short leads on to `Talk:`
    policys_manner: Manner = field(default_factory=Manner)  # for a copy of the model in training

    def check(self, spec: PlayerSpec) -> None:
        if self.role == "buyer" and spec.persona != "neutral":
            raise InputError("only a seller has a `persona`. Remove it, or describe the buyer in its `prompt`.")
        if spec.device:
            find_device(spec.device)

    def sampling_of(self, spec: PlayerSpec) -> tuple[float, int]:
        """Its temperature and its token limit."""
        limit = spec.max_tokens or (spec.recorded.max_tokens if self.manner_of(spec).legal_moves else None)
        return self.temperature if spec.temperature is None else spec.temperature, limit or self.max_tokens

    def manner_of(self, spec: PlayerSpec) -> Manner:
        own = self.policys_manner if spec.is_policy else spec.recorded.manner
        return own.unless(spec)

    def reasoning_of(self, spec: PlayerSpec) -> str:
        return spec.reasoning or spec.recorded.reasoning or self.reasoning

    def describe(self, spec: PlayerSpec, prompts: Prompts) -> Record:
        """The spec with every default filled in."""
        given = {each.name: getattr(spec, each.name) for each in fields(spec) if each.name not in ("prompt", "player")}
        given |= dict.fromkeys(SETTINGS) | self.manner_of(spec).changed
        described = {key: value for key, value in given.items() if value is not None}
        if self.role == "buyer":
            del described["persona"]
        if spec.kind not in ("script", "object"):
            described["temperature"], described["max_tokens"] = self.sampling_of(spec)
        if spec.kind != "script":
            described["prompt"] = prompts.of(self.role)
        if spec.kind == "model":
            described["reasoning"] = self.reasoning_of(spec)
            described["weights_digest"] = weights_digest(str(spec.name))
        return described

    def local_player(self, spec: PlayerSpec, weights: "Weights", chat: "ChatFormat") -> Player:
        from .local.drawing import local_sampler
        from .local.loading import context_window
        from .local.player import FORCED_FINISH, LocalPlayer, stop_ids_of
        from .local.sampler import Sampling
        from .local.thinking import END_THINKING

        temperature, max_tokens = self.sampling_of(spec)
        return LocalPlayer(
            local_sampler(weights, Sampling(temperature), self.token_tree, self.static_cache),
            chat,
            stop_ids_of(weights.model, chat),
            context_window(weights.model.config),
            max_tokens,
            self.max_context_length,
            native_thinking=self.reasoning_of(spec) == "native",
            forced_finish=FORCED_FINISH if self.in_a_game else END_THINKING,
            regex=self.manner_of(spec).regex,
        )


def prepare_player(spec: PlayerSpec, side: Side, game: GameSetup) -> tuple[Callable[[], Player], Record]:
    """Check a model, a server or a script. Returns its loader, and what the check adds to its description."""
    if spec.is_policy:
        raise InputError("it needs a `name`: a script, a model or a server. Only a training run has snapshots.")
    side.check(spec)
    if (own := spec.player) is not None:
        return lambda: OwnPlayer(own), {}
    if spec.kind == "script":
        script = game.script(str(spec.name), side.role, spec.persona)
        return lambda: script, {}
    manner = side.manner_of(spec)
    if not side.in_a_game and manner.needs_a_game:
        raise InputError(f"`{next(iter(manner.changed))}` needs a game. Turn it off in the player's spec.")
    manner.check(game)
    if spec.kind == "server":
        from .remote import RemotePlayer

        player = RemotePlayer(spec, *side.sampling_of(spec), is_opponent=side.role != game.rules.role)
        # A bare URL may serve another model tomorrow, which a resume or a comparison must notice.
        return lambda: manner.seat(player, game), {"name": f"{str(spec.name).partition('#')[0]}#{player.model}"}
    return _prepare_model(str(spec.name), spec, side, game), {}


def check_can_offer(name: str, chat: "ChatFormat", game: GameSetup, manner: Manner) -> None:
    """A small vocabulary, such as a bundled model's, may have no way to spell another game's moves or currency."""

    def spells(text: str) -> bool:
        return text in chat.decode(chat.encode_text(f"Action: {text}"))

    if manner.offers_in == "percent":
        if not spells(f"{game.spelling.partition(' ')[0]} 123%"):
            raise InputError(f"{name} has no tokens for a percentage. Use another model, or `offers_in: money`.")
    elif not spells(game.spelling):
        say_once(f"{name} has no tokens for {game.spelling!r}, so none of its offers will be read. Use another model.")


def find_device(name: str | None) -> "torch.device":
    import torch

    wanted = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError, TypeError):
        raise InputError(f"`device` is {wanted!r}, which this machine does not have. Try cpu or cuda:0.") from None


def _prepare_model(name: str, spec: PlayerSpec, side: Side, game: GameSetup) -> Callable[[], Player]:
    import torch

    from .local.chat import ChatFormat
    from .local.loading import check_can_sample, load_config, load_tokenizer, load_weights
    from .local.sampler import Weights

    check_can_sample(load_config(name))
    chat = ChatFormat(load_tokenizer(name), spec.recorded.chat_template_kwargs, side.reasoning_of(spec) == "native")
    manner = side.manner_of(spec)
    if side.in_a_game:
        check_can_offer(name, chat, game, manner)
    device = find_device(spec.device or side.device)

    def load() -> Player:
        model = load_weights(name, dtype=torch.float32 if device.type == "cpu" else "auto")
        player = side.local_player(spec, Weights(model.requires_grad_(False).to(device)), chat)
        return manner.seat(player, game)

    return load
