"""The step that every arm of the benchmark takes: a random model, and episodes of fixed lengths."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from negotiation_trl.protocols import Conversation, Feedback, Interruption, Message, Player, Reply, Row, Step
from negotiation_trl.training.tasks.task import Seeds

GROUP, TURNS = 8, 4
SYSTEM, PRODUCT, BUYER, SELLER, FEEDBACK = 300, 600, 60, 50, 400  # tokens
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|> {{ message.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> {% endif %}"
)
# The shapes of SmolLM2-135M and of a model of that width with Qwen3.5's layers. Neither needs a download.
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_QUICK = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 3, "num_key_value_heads": 1}
_HYBRID = {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
FULL_LAYERS, FULL_VOCABULARY = 30, 49_152


def build_model(architecture: str, layers: int, quick: bool) -> Any:
    """With fewer layers the vocabulary shrinks in step, so that the output head keeps its share of the work."""
    sizes: dict[str, Any] = {**(_QUICK if quick else _SMOLLM2), "num_hidden_layers": layers}
    sizes |= {"vocab_size": 512 if quick else FULL_VOCABULARY * layers // FULL_LAYERS, "tie_word_embeddings": True}
    sizes |= {"max_position_embeddings": 8192, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    if architecture == "qwen3_5":
        heads = sizes["num_key_value_heads"]
        config = transformers.Qwen3_5TextConfig(
            **sizes, **_HYBRID, linear_num_key_heads=heads, linear_num_value_heads=2 * heads
        )
    else:
        config = transformers.LlamaConfig(**sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def build_tokenizer(vocabulary: int) -> Any:
    """A word is a token, so a text's length in tokens is known."""
    special = ["<|pad|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<unk>"]
    names = [*special, *(f"w{number}" for number in range(len(special), vocabulary))]
    backend = Tokenizer(models.WordLevel({name: id_ for id_, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=special[0],
        eos_token=special[1],
        extra_special_tokens=special[2:5],
        chat_template=TEMPLATE,
        padding_side="left",
    )


def words(count: int, *seed: object) -> str:
    rng = random.Random(repr(seed))
    return " ".join(f"w{rng.randrange(10, 500)}" for _ in range(count))


def opening(role: str, product: object) -> list[Message]:
    return [Message("system", words(SYSTEM, role)), Message("user", words(PRODUCT, product))]


def feedback(episode: object) -> str:
    """No two episodes get the same, which is the dearest case for the tree."""
    return words(FEEDBACK, "feedback", episode)


def as_heard(text: str) -> str:
    """A random model also draws special tokens. Spelled out, they would change a message's length."""
    return " ".join(word if word.startswith("w") else "w9" for word in text.split())


@dataclass
class Score:
    reward: float


@dataclass
class FixedTurns:
    """An environment in which both sides talk for a fixed number of turns, for a random reward."""

    product: object
    seller: Conversation
    result: Score
    waits = False

    async def reset(self) -> Step:
        return Step(tuple(opening("buyer", self.product)))

    async def step(self, reply: Reply) -> Step:
        self.seller.messages.append(Message("user", as_heard(reply.text)))
        self.seller.keep(reply := await self.seller.ask(None))
        return Step((Message("user", as_heard(reply.text)),), done=self.seller.draws == TURNS)

    async def close(self, cause: Interruption | None) -> None:
        if cause:
            raise cause

    def feedback(self, group: Sequence[Any], max_chars: int | None = None) -> Feedback:
        return Feedback(feedback(self.seller.seed), has_demonstration=False)


def fixed_turns(seller: Player, row: Row, seeds: Seeds) -> FixedTurns:
    seller_side = Conversation(seller, seeds.episode, opening("seller", row["codename"]))
    return FixedTurns(row["codename"], seller_side, Score(random.Random(seeds.episode).random()))


def take_over(trainer: Any, environment: Callable[[Row, Seeds], FixedTurns]) -> None:
    """Makes a trainer play these episodes in place of its game, and neither measure nor report on them."""
    trainer._monitors.status.leave_report = lambda announce=True: None
    vars(trainer._setup.task).update(
        dict.fromkeys(["metrics", "mix", "vital_signs", "learn"], lambda *_: {}),
        environment=environment,
        record=lambda result, **extras: {"reward": result.reward, **extras},
        parts_of=lambda text: ["other"] * len(text),
    )
