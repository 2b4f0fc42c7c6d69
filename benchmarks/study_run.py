"""One run of the study: an arm is trained in this process, and plays held-out products on the way."""

import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil
from statistics import fmean
from tempfile import TemporaryDirectory

from datasets import Dataset, DatasetDict
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from negotiation_trl import NegotiationConfig, NegotiationTrainer
from negotiation_trl.games.coach import Review
from negotiation_trl.games.price.coach import PriceCoach, buyers_moves, choices
from negotiation_trl.games.price.scripts import LinearBuyer
from negotiation_trl.games.state import State
from negotiation_trl.protocols import Player
from negotiation_trl.rollout.episodes import Episode
from negotiation_trl.storage.formats import Record
from negotiation_trl.training.experience import ExperienceBuilder
from negotiation_trl.training.loss.inputs import Experience
from negotiation_trl.training.rewards import Scored
from negotiation_trl.training.rollouts import Batch

TEST_EPISODES = 2  # for each product
LOGGED = ["reward", "buyer_error_rate", "teacher/ranking_accuracy", "teacher/trust", "coach/regret"]


class RandomHints(PriceCoach):
    """A control: the coach's turns and weights, with any legal move as the advice."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._rng = random.Random(seed)

    def review(self, episodes: Sequence[State]) -> list[Review] | None:
        reviews = super().review(episodes)
        for episode, review in zip(episodes, reviews or [], strict=False):
            for turn, (view, _) in enumerate(buyers_moves(episode)):
                if correction := review[turn]:
                    review[turn] = replace(correction, advice=self._rng.choice(choices(view)).hint(view))
        return reviews


@dataclass(frozen=True)
class RegretAsCredit:
    """A control with no teacher: a turn's advantage falls by what it lost, less the batch's mean at that turn."""

    builder: ExperienceBuilder
    weight: float

    def build(self, batch: Batch, episodes: Sequence[Episode], scored: Scored, max_steps: int) -> list[Experience]:
        reviews = [each.record.get("coach", [None] * len(each.turns)) for each in scored.episodes]
        regrets = [[each["weight"] if each else 0.0 for each in review] for review in reviews]
        by_turn = defaultdict(list)
        for own in regrets:
            for turn, regret in enumerate(own):
                by_turn[turn].append(regret)
        experience = self.builder.build(batch, episodes, scored, max_steps)
        for each, own in zip(experience, regrets, strict=True):
            for turn, regret in enumerate(own):
                each.advantages[turn] -= self.weight * (regret - fmean(by_turn[turn]))
        return experience


def play(trainer: NegotiationTrainer, products: Dataset, repeats: int, player: Player | None = None) -> list[float]:
    """Each product's mean reward, for the policy unless `player` stands in. The run's seed fixes the seller's."""
    rows = [row for row in products for _ in range(repeats)]
    with trainer._rollouts.together():
        episodes = trainer._rollouts.play(Batch(rows, range(len(rows)), repeats, step=0), player)
    rewards = [each.environment.result.reward or 0.0 for each in episodes]
    return [round(fmean(rewards[at : at + repeats]), 3) for at in range(0, len(rewards), repeats)]


class Curve(TrainerCallback):
    """The validation reward after each of `steps`, with the CPU seconds that training alone has taken."""

    def __init__(self, trainer: NegotiationTrainer, products: Dataset, steps: Sequence[int], repeats: int) -> None:
        self._trainer, self._products, self._steps, self._repeats = trainer, products, steps, repeats
        self._seconds = 0.0
        self.points: list[Record] = []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._seconds -= time.process_time()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._seconds += time.process_time()
        if state.global_step in self._steps:
            reward = fmean(play(self._trainer, self._products, self._repeats))
            episodes = state.global_step * self._trainer.run_plan.episodes_per_step
            self.points.append({"episodes": episodes, "seconds": round(self._seconds, 2), "reward": round(reward, 4)})


@dataclass(frozen=True)
class Run:
    settings: Record  # the config's, with `model`, and `random_hints` or `regret_weight` for a control
    catalog: DatasetDict

    def trial(self) -> Record:
        with self._trainer() as trainer:
            return self._train(trainer, [1], repeats=2)

    def tested(self) -> Record:
        with self._trainer() as trainer:
            result = self._train(trainer, [0.25, 0.5, 1], repeats=1)
            result["test"] = play(trainer, self.catalog["test"], TEST_EPISODES)
            coach = trainer._setup.task.coach
            if type(coach) is PriceCoach and coach.player and trainer.run_plan.uses_teacher:
                result["coach_playing"] = play(trainer, self.catalog["test"], 1, coach.player)
            return result

    def untrained(self) -> Record:
        with self._trainer() as trainer:
            reward = round(fmean(play(trainer, self.catalog["validation"], 2)), 4)
            return {
                "curve": [{"episodes": 0, "seconds": 0, "reward": reward}],
                "test": play(trainer, self.catalog["test"], TEST_EPISODES),
                "linear": play(trainer, self.catalog["test"], TEST_EPISODES, LinearBuyer()),
            }

    def _train(self, trainer: NegotiationTrainer, looks: Sequence[float], repeats: int) -> Record:
        """`looks` are the shares of the run after which it plays the validation split."""
        steps = [ceil(share * trainer.args.max_steps) for share in looks]
        trainer.add_callback(curve := Curve(trainer, self.catalog["validation"], steps, repeats))
        trainer.train()
        logs = trainer.state.log_history
        by_step = {name: [round(log[name], 3) for log in logs if log.get(name) is not None] for name in LOGGED}
        return {"curve": curve.points, "steps": by_step}

    @contextmanager
    def _trainer(self) -> Iterator[NegotiationTrainer]:
        settings = dict(self.settings)
        model, random_hints = settings.pop("model"), settings.pop("random_hints", False)
        regret_weight = settings.pop("regret_weight", 0)
        with TemporaryDirectory() as folder:
            # A run that collapses must go on, so that every arm plays as many episodes.
            args = NegotiationConfig(folder, health_patience=0, save_strategy="no", disable_tqdm=True, **settings)
            trainer = NegotiationTrainer(model, args=args, train_dataset=self.catalog["train"])
            trainer.remove_callback(PrinterCallback)
            trainer._monitors.status.leave_report = lambda announce=True: None  # type: ignore[method-assign]
            if random_hints:
                trainer._setup.task.coach = RandomHints(args.seed)
            if regret_weight:
                trainer._experience = RegretAsCredit(trainer._experience, regret_weight)  # type: ignore[assignment]
            yield trainer
