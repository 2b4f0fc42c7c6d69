"""The part of the trainer that turns a batch of rows into micro-batches: play, rewards, advantages and feedback."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object

from ..rollout.play import Episode
from .credit_sample import sampled_places, spell
from .distillation import lambda_at
from .health import Health, reply_totals
from .meter import StepMeter, means
from .micro_batch import Experience, MicroBatch
from .objective import Objective
from .playing import PlayingTrainer
from .rewards import advantages_of, score
from .teacher import teacher_turns, token_parts
from .tracking import Tracking


class GatheringTrainer(PlayingTrainer):
    _buffered_inputs: list[MicroBatch] | None
    _feedback_func: Callable[..., str] | None
    _health: Health
    _meter: StepMeter
    _objective: Objective
    _tracking: Tracking | None

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """TRL's buffering without its shuffle, so that a group stays together."""
        args = self.args
        generate_every = args.micro_batches_per_generation
        if self._step % generate_every == 0 or self._buffered_inputs is None:
            self._buffered_inputs = self._gather_experience(generation_batch, self._step // generate_every)
        return self._buffered_inputs[self._step % args.steps_per_generation]

    def _gather_experience(self, rows: list[dict[str, Any]], batch_number: int) -> list[MicroBatch]:
        args, setup, size = self.args, self._setup, self.num_generations
        first = self.accelerator.process_index * len(rows)
        places = range(first, first + len(rows))  # in the batch of all ranks, across which a group may stretch
        with self._meter.phase("play"), self._rollout():
            episodes = self._play(rows, places, batch_number)

        with self._meter.phase("rewards"):
            step, groups = self.state.global_step + 1, len(rows) * self.accelerator.num_processes // size

            def about(place: int, tokens: int | None) -> dict[str, Any]:
                return {"step": step, "group": batch_number * groups + place // size, "tokens": tokens}

            own = [about(place, episode.token_count) for place, episode in zip(places, episodes, strict=True)]
            advantages, metrics = advantages_of(self, score(self, rows, episodes, own, "train"), episodes)
            played = gather_object([(episode.environment.result, episode.token_count) for episode in episodes])
            results = [result for result, _ in played]
            records = [setup.task.record(result, **about(at, tokens)) for at, (result, tokens) in enumerate(played)]
            if args.should_save:
                self._folder.log_episodes(records)
            setup.task.learn([results[start : start + size] for start in range(0, len(results), size)])
            weight = lambda_at(step - 1, args.sdpo_lambda, args.sdpo_lambda_final, args.sdpo_lambda_steps)
            self._meter.note(self._take_stock(episodes, played, records) | metrics | {"sdpo_lambda": weight})

        experience = []
        first_group = [record["reward"] for record in records[: min(size, len(rows))]]
        sampled = sampled_places(step, self.state.max_steps, first_group)  # all of them on the first rank
        for place, episode in zip(places, episodes, strict=True):
            turns, record = episode.turns if self._is_trained(episode) else [], records[place]
            each = Experience(turns, advantages[place], [], record["group"], record["reward"], [])
            if weight < 1:
                group = slice(place - place % size, place - place % size + size)
                with self._meter.phase("teacher"):
                    each = self._inform(each, episode, results[group], records[group], place % size, place in sampled)
            experience.append(each)
        return self._objective.micro_batches(experience, weight, groups)

    def _inform(
        self,
        plain: Experience,
        episode: Episode,
        group: Sequence[Any],
        records: Sequence[Any],
        index: int,
        sampled: bool,
    ) -> Experience:
        """Add the turns as the teacher sees them, and what its diagnostics need. `index` is the place in the group."""
        setup, custom, record = self._setup, self._feedback_func, records[index]
        rewrite = (lambda text: custom(episode=record, group=records, default=text)) if custom else None
        turns, feedback = teacher_turns(episode, group, setup.chat, self.args.feedback_position, setup.window, rewrite)
        self._meter.add("teacher/demonstration_rate", feedback.has_demonstration, not custom)
        parts = [part for turn in plain.turns for part in token_parts(turn, setup.chat, setup.task.parts_of)]
        sample = None
        if sampled:
            sample = {"step": record["step"], "group": record["group"], "index": index, "feedback": feedback.text}
            sample |= {"advantages": plain.advantages, "tokens": [spell(turn, setup.chat) for turn in plain.turns]}
        return replace(plain, informed=turns[: len(plain.turns)], parts=parts, sample=sample)

    def _take_stock(
        self,
        episodes: Sequence[Episode],
        played: Sequence[tuple[Any, int | None]],
        records: Sequence[Mapping[str, Any]],
    ) -> dict[str, float | None]:
        """The metrics of a batch, which the health callback and the tracker also get to see."""
        task, size, results = self._setup.task, self.num_generations, [result for result, _ in played]
        metrics = task.metrics(played, len(played) // size)
        signs = means(gather_object([reply_totals([turn for episode in episodes for turn in episode.turns])]))
        self._health.observe(task.vital_signs(metrics) | signs, len(played))
        if self._tracking:
            first_group = zip(records[:size], results, strict=False)
            self._tracking.episodes = [[r["step"], r["group"], r["reward"], task.as_text(e)] for r, e in first_group]
        return metrics | task.mix(results) | {f"replies/{name}": value for name, value in signs.items()}

    def _is_trained(self, episode: Episode) -> bool:
        cut_off = self.mask_truncated_completions and any(reply.truncated for reply in episode.replies)
        return episode.environment.result.reward is not None and not cut_off
