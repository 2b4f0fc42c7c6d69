"""A game against a pool of opponents, as the trainer's task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset

from ...errors import InputError, located
from ...evaluation.baselines import baselines_for
from ...evaluation.match import describe_scenarios
from ...evaluation.metrics import Played, summarize
from ...games.catalogs import loaded_with
from ...games.coach import Coach
from ...games.display import describe
from ...games.environment import GameEnvironment
from ...games.grammar import least_tokens
from ...games.logs import to_record, vital_signs
from ...games.own_reward import OwnReward
from ...games.registry import make_game
from ...games.replies import PARTS, reply_parts
from ...games.splits import Scenario
from ...games.state import State
from ...players.folders import ModelRecord, write_record
from ...players.local.chat import ChatFormat
from ...players.local.guide import vocabulary_of
from ...players.local.player import FORCED_FINISH
from ...players.manner import Manner
from ...players.preparing import check_can_offer
from ...players.runs import Run, without_defaults
from ...protocols import Message, Player, Row
from ...rollout.forks import Sharing
from ...storage.formats import Record
from ..plan import RunPlan
from ..weights.frozen import FrozenWeights
from .datasets import each_row
from .opponents import Pool
from .task import Finished, Seeds, Task

MOST_CATEGORIES = 20  # that get a metric of their own
_BY_OPPONENT = ["reward", "deal_rate", "bargained_ratio"]


class Bargaining(Task[State]):
    purpose = (
        "to bargain. `negotiation.json` holds the prompts that it expects. A model can break its limit, so check each "
        "offer before acting on it"
    )
    parts = PARTS
    forced_finish = FORCED_FINISH

    def __init__(self, plan: RunPlan, recorded: ModelRecord) -> None:
        super().__init__(plan)
        own_reward = OwnReward.of(plan.game_reward)
        plain = make_game(plan.game, vars(plan), oracle_feedback=plan.feedback == "oracle", own_reward=own_reward)
        self.game = replace(plain, prompts=recorded.prompts_or(plain.prompts).changed(plan.prompts))
        self.manner = Manner.of(recorded.manner.unless(plan).changed | self.manner.changed)
        self.manner.check(self.game)
        # Prompts that the policy learned in a warm start mean nothing to another model.
        self.pool = Pool(plan, self.game, plain.prompts.changed(plan.prompts), self.manner)
        if "coach" in (plan.turn_credit, plan.feedback):
            self.game.need_legal("The coach")
            self.coach = Coach(as_played=plan.turn_credit == "coach")
        self._pooled = len(self.pool.opponents) > 1
        self._seen_before = recorded.run.trained_on
        self._trained_on = self._seen_before
        self._source: Record = {}
        self._categories: list[str] = []

    def check(self, name: str, dataset: Dataset, chat: ChatFormat, max_context_length: int) -> None:
        with located(f"`{name}`"):
            scenarios, openings = self.read(dataset)
        self.game.check(scenarios[0])
        check_can_offer("The model", chat, self.game, self.manner)
        if self.manner.legal_moves:
            self._check_room_for_actions(scenarios, chat, chat.opens_thinking(chat.context(openings[0])))
        shortest = len(chat.context(min(openings, key=lambda messages: len(messages[-1].content))))
        if shortest > max_context_length:
            raise InputError(
                f"The shortest opening of `{name}` has {shortest} tokens, but prompts are limited to "
                f"{max_context_length}. Raise `max_context_length`, or use shorter `prompts`."
            )

    def _check_room_for_actions(self, scenarios: Sequence[Scenario], chat: ChatFormat, is_thinking: bool) -> None:
        plan, views = self._plan, (self.game.begin(each).view(role) for each in scenarios for role in self.game.roles)
        longest = max((self.manner.legal(self.game, view) for view in views), key=lambda each: each.longest)
        # To accept an offer takes a letter more than to make one.
        least = least_tokens(longest, vocabulary_of(chat).frame(is_thinking=is_thinking)) + 1
        if plan.reasoning != "native" and plan.reply_limit < least:
            raise InputError(
                f"Under `legal_moves` an action may take {least} tokens here, and `max_completion_length` is "
                f"{plan.reply_limit}. Raise it."
            )

    def read(self, dataset: Dataset) -> tuple[list[Scenario], list[list[Message]]]:
        """Its scenarios, and the policy's opening for each."""
        scenarios, openings = [], []
        for number, row in enumerate(each_row(dataset), 1):
            with located(f"row {number}"):
                scenarios.append(self.game.scenario(row))
                openings.append(self.game.opening(self.game.rules.role, scenarios[-1]))
        return scenarios, openings

    def prepare(self, train_dataset: Dataset) -> Record:
        scenarios = [self.game.scenario(row) for row in each_row(train_dataset)]
        self._trained_on = self._seen_before | self.game.catalog.seen_in(scenarios)
        self._source = loaded_with(train_dataset)
        counts = Counter(scenario.category for scenario in scenarios)
        self._categories = [category for category, _ in counts.most_common(MOST_CATEGORIES)]
        prompts = {name: text for role in self.game.roles for name, text in self.game.prompts.of(role).items()}
        settings = {"reasoning": self._plan.reasoning, "prompts": prompts}
        settings |= self.manner.changed
        opponents = {str(number): each.identity() for number, each in enumerate(self.pool.opponents, 1)}
        return {
            "game": self.game.settings | settings,
            "opponent": opponents | {"selection": self._plan.opponent_selection} if self._pooled else opponents["1"],
            "catalog": describe_scenarios(scenarios),
        }

    def fingerprint(self, dataset: Dataset) -> Record:
        return describe_scenarios([self.game.scenario(row) for row in each_row(dataset)])

    def note_imitated(self, identities: Iterable[str]) -> None:
        """What a warm start learns from is trained on too."""
        self._trained_on |= {*identities}

    def held_out(self, rows: Sequence[Row]) -> Sequence[Row]:
        return [row for row in rows if not self.game.catalog.is_among(self._trained_on, self.game.scenario(row))]

    def load_opponents(self, frozen: FrozenWeights, chat: ChatFormat) -> None:
        for opponent in self.pool.opponents:
            opponent.load(frozen, chat)

    def seat(self, policy: Player) -> Player:
        return self.manner.seat(policy, self.game)

    def reading(self, result: State) -> Callable[[Sequence[Message]], list[Message]] | None:
        if not self.manner.needs_a_game:
            return None
        return partial(self.manner.as_read, game=self.game, view=result.view(result.rules.role))

    def environment(self, row: Row, seeds: Seeds) -> GameEnvironment:
        environment = self.pool.environment(self.game, self.game.scenario(row), seeds)
        if seeds.answers is not None:
            environment.opponent.player = Sharing(environment.opponent.player, seeds.answers)
        return environment

    def better_reply(self, result: State, turn: int) -> str:
        then, made = result.before_each(result.rules.role)[turn]
        return result.game.advice(then, made.statement.action) if made.statement else ""

    def parts_of(self, text: str) -> list[str]:
        return reply_parts(text)

    def baselines(self, repeats: int) -> tuple[dict[str, Player], int]:
        return baselines_for(self.game, [each.member.spec for each in self.pool.opponents], repeats)

    def learn(self, groups: Sequence[Sequence[Finished[State]]], rewards: Sequence[float]) -> None:
        self.pool.learn([[each.result for each in group] for group in groups])
        if self.coach:
            episodes = [each for group in groups for each in group]
            reviews = self.coach.learn_and_review([each.result for each in episodes], rewards)
            for each, review in zip(episodes, reviews, strict=True):
                each.record.update({} if review is None else {"coach": [one and asdict(one) for one in review]})

    def record(self, result: State, **extras: object) -> Record:
        return to_record(result, **extras)

    def metrics(self, played: Sequence[Finished[State]], groups: int) -> dict[str, float | None]:
        episodes = [Played(each.result, each.record["tokens"], self.game.variety.both_roles) for each in played]
        metrics = summarize(episodes, groups) | _coach_metrics(played)
        for label in self.pool.labels if self._pooled else []:
            met = [each for each in episodes if each.episode.opponent == label]
            own = summarize(met, groups) if met else {}
            metrics[f"opponent/{label}/share"] = len(met) / len(episodes)
            metrics |= {f"opponent/{label}/{name}": own.get(name) for name in _BY_OPPONENT if name in metrics}
        return metrics

    def mix(self, played: Sequence[Finished[State]]) -> dict[str, float]:
        scenarios = [each.result.case for each in played]
        shown = Counter(each.category if each.category in self._categories else "other" for each in scenarios)
        shares = {f"products/category/{name}": shown[name] / len(scenarios) for name in [*self._categories, "other"]}
        return self.game.catalog.mix(scenarios) | shares

    def vital_signs(self, metrics: Mapping[str, Any]) -> dict[str, float | None]:
        signs = vital_signs(metrics)
        if self.game.own_reward and "reward" not in self._plan.limits:  # only the user knows its scale
            del signs["reward"]
        return signs

    def as_text(self, result: State) -> str:
        return describe(result)

    def describe(self) -> Record:
        return {
            "task": "bargaining",
            "game": self.game.name,
            "opponent": ", ".join(self.pool.labels),
            "prompts": asdict(self.pool.opponents[0].game.prompts),
        }

    def save(self, model_folder: Path) -> None:
        fitted = self.coach.fitted() if self.coach else None
        record = ModelRecord(self.game.prompts, self._plan.reasoning, self.game.name, self._plan.chat_template_kwargs)
        reward, rules = self.game.own_reward, self.game.rule_settings
        settings = rules | without_defaults(self._source) | ({"game_reward": reward.path} if reward else {})
        run = Run("", settings, reward.digest if reward else None, " ".join(self._trained_on))
        limit = self._plan.reply_limit if self.manner.legal_moves else None
        write_record(model_folder, replace(record, manner=self.manner, max_tokens=limit, run=run), fitted)

    def state_dict(self) -> Record:
        coach = {"coach": self.coach.state_dict()} if self.coach else {}
        return {**self.pool.state_dict(), "reader": self.game.rules.reader, **coach}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pool.load_state_dict(state)
        if self.coach and "coach" in state:
            self.coach.load_state_dict(state["coach"])
        self.game = self.game.under(reader=state["reader"])  # a run keeps the reader that it began with


def _coach_metrics(episodes: Sequence[Finished[State]]) -> dict[str, float]:
    reviews = [each.record["coach"] for each in episodes if "coach" in each.record]
    corrected = defaultdict(list)
    for corrections in reviews:
        for number, correction in enumerate(corrections, 1):
            corrected[number].append(correction is not None)
    if not corrected:
        return {}
    return {
        "coach/regret": fmean(sum(each["regret"] for each in corrections if each) for corrections in reviews),
        "coach/disagreement": fmean(each for turn in corrected.values() for each in turn),
        **{f"coach/disagreement/turn_{number}": fmean(each) for number, each in corrected.items()},
    }
