"""A training step of a recipe on the meta device: its play through `play`, and a micro-batch through `score`."""

import copy
import random
from collections.abc import Sequence
from dataclasses import fields
from typing import Any
from unittest.mock import patch

import haggling
import torch
import transformers
import workload
from haggling import ANSWER, FORCED, HEARD, OPENING
from liger_kernel.transformers import _apply_liger_kernel_to_instance
from trl.trainer.utils import add_fused_lm_head
from workload import FEEDBACK

from negotiation_trl import NegotiationConfig
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.drawing import Bursts, local_sampler
from negotiation_trl.players.local.player import LocalPlayer
from negotiation_trl.players.local.sampler import Sampling, Weights
from negotiation_trl.protocols import Conversation, Tokens
from negotiation_trl.rollout.episodes import Episode, in_batches, play
from negotiation_trl.run.memory import Shape
from negotiation_trl.training.loss.scoring import TokenTree, score
from negotiation_trl.training.plan import resolve
from negotiation_trl.training.weights.frozen import Copies
from negotiation_trl.tree.prefixes import PrefixCache

from .counter import Tally

HEADER = 5  # tokens
GROUP_TURNS = [1, 2, 2, 2, 3, 3, 4, 5]


class CountedStep:
    def __init__(self, recipe: dict[str, Any], config: transformers.PreTrainedConfig) -> None:
        self.recipe, self.tally = recipe, Tally()
        self.episodes = recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"]
        with torch.device("meta"):
            self.buyer = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, recipe["dtype"]))
        self.seller = copy.deepcopy(self.buyer)
        if recipe["use_liger_kernel"]:  # the trainer copies the seller before this
            _apply_liger_kernel_to_instance(self.buyer, fused_linear_cross_entropy=False)
        add_fused_lm_head(self.buyer, outputs=("log_probs", "entropy"))
        add_fused_lm_head(self.seller)
        for parameter in (*self.buyer.parameters(), *self.seller.parameters()):
            self.tally.hold(parameter)
            parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))  # as if offloaded
        self._players = [
            self._player(self.buyer, recipe["temperature"]),
            self._player(self.seller, recipe["opponent"]["temperature"]),
        ]

    def _player(self, model: Any, temperature: float) -> LocalPlayer:
        recipe, tokenizer = self.recipe, haggling.thinking_tokenizer(512)
        static = recipe.get("cache_implementation") == "static"
        sampler = local_sampler(Weights(model), Sampling(temperature), True, static)
        limits = model.config.max_position_embeddings, recipe["max_completion_length"], recipe["max_context_length"]
        stops = {tokenizer.eos_token_id}
        return LocalPlayer(sampler, ChatFormat(tokenizer), stops, *limits, True, True, haggling.FORCED_FINISH)

    def play(self, turns: Sequence[int]) -> dict[str, int]:
        """`turns` has a number for each episode of the step."""
        tally, (buyer, seller), group = self.tally, self._players, self.recipe["num_generations"]
        episodes = []
        for number, count in enumerate(turns):
            seller_side = Conversation(seller, -1 - number, haggling.opening("seller", number // group))
            environment = haggling.Haggling(number // group, seller_side, workload.Score(0), count)
            episodes.append(Episode(environment, Conversation(buyer, number)))
        read, take = PrefixCache.read, Bursts.take
        length = self.recipe["max_completion_length"] + FORCED + ANSWER

        def reading(*args: Any) -> Any:
            before, ends = tally.counts["launches"], read(*args)
            tally.counts["prefill"] = max(tally.counts["prefill"], tally.counts["launches"] - before)
            return ends

        def taking(bursts: Bursts) -> int:
            tally.counts.update(steps=(steps := take(bursts)))
            return steps

        self._begin()
        with (
            tally.counting(),
            haggling.replies_ending_at(lambda: length),
            patch.object(PrefixCache, "read", reading),
            patch.object(Bursts, "take", taking),
        ):
            for some in in_batches(episodes, self.recipe.get("generation_batch_size", self.episodes)):
                play(some)
        assert [[len(turn.reply) for turn in each.turns] for each in episodes] == [[length] * n for n in turns]
        return {**tally.counts, "peak": tally.peak}

    def update(self, turns: Sequence[int], live: bool) -> dict[str, int]:
        """The student, the teacher and the backward pass, on a group. Unless `live`, the seller's weights teach."""
        model, (students, teachers) = self.buyer.train(), group_of(turns, self.recipe["max_completion_length"])
        if self.recipe["activation_checkpointing"]:
            model.activation_checkpointing_enable({"use_reentrant": False})
        self._begin()
        with self.tally.counting():
            tree, teaching = (TokenTree(students, teachers), model) if live else (TokenTree(students), self.seller)
            student = score(model, model, students, tree)
            with torch.no_grad(), Weights(teaching).in_use():
                teacher = score(teaching, teaching, teachers, tree if live else TokenTree(teachers))
            del tree
            (student.logprobs * teacher.logprobs).sum().backward()
        return {**self.tally.counts, "peak": self.tally.peak}

    def dry_run(self) -> tuple[float, float]:
        """What a dry run on a GPU estimates, usually and at worst, if the optimizer is offloaded."""
        settings = {each.name: self.recipe[each.name] for each in fields(NegotiationConfig) if each.name in self.recipe}
        args = NegotiationConfig(**settings)
        args.use_cpu, shape = False, Shape.of(self.buyer.config, self.buyer.dtype, None)
        plan = resolve(args)
        needs = haggling.estimated(Copies(plan, [each.spec for each in plan.pool], None, False), shape)
        offloaded = needs.kept["gradients and optimizer"]
        return needs.device - offloaded, needs.at_worst - offloaded

    def _begin(self) -> None:
        self.tally.counts.clear()
        self.tally.peak = self.tally.held


def group_of(turns: Sequence[int], thinking: int) -> tuple[list[list[Tokens]], list[list[Tokens]]]:
    """The student's and the teacher's view. First replies begin alike for up to 6 tokens, and feedback for 4."""
    source = random.Random(0)

    def ids(count: int) -> tuple[int, ...]:
        return tuple(source.choices(range(10, 200_000), k=count))

    header, opening, alike, lead_in = ids(HEADER), ids(OPENING - HEADER), ids(6), ids(4)
    logprobs = (0.0,) * thinking + (None,) * FORCED + (0.0,) * ANSWER
    students: list[list[Tokens]] = [[] for _ in turns]
    teachers: list[list[Tokens]] = [[] for _ in turns]
    for number, count in enumerate(turns):
        history, start, feedback = opening, alike[: 2 * (number % 4)], lead_in + ids(FEEDBACK - len(lead_in))
        for _ in range(count):
            reply, start = start + ids(len(logprobs) - len(start)), ()
            students[number].append(Tokens(history + header, reply, logprobs))
            teachers[number].append(Tokens(history + feedback + header, reply, logprobs))
            history += header + reply + ids(HEARD - HEADER)
    return students, teachers
