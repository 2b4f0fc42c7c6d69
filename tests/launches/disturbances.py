"""What the tests of launches do to a trainer just before it trains. They use its private names only here."""

import os
import signal
from itertools import count

import torch
from transformers import TrainerCallback

from negotiation_trl import Unavailable
from negotiation_trl.players.local import sampler


def opponent_of(trainer):
    """Its `_player` can be read and replaced."""
    return trainer._setup.task.pool.opponents[0]


def kill_while_saving_step_4(trainer):
    save = trainer._save_rng_state  # transformers calls it after the weights and the optimizer are written

    def save_or_die(path):
        if path.endswith("-4"):
            os.kill(os.getpid(), signal.SIGKILL)
        save(path)

    trainer._save_rng_state = save_or_die


class SignalInStep3(TrainerCallback):
    def __init__(self, number, ranks):
        self.number, self.ranks = number, ranks

    def on_step_begin(self, args, state, control, **kwargs):
        if args.process_index in self.ranks and state.global_step == 2:
            os.kill(os.getpid(), self.number)


def terminate_rank_1_in_step_3(trainer):
    trainer.add_callback(SignalInStep3(signal.SIGTERM, ranks=[1]))


def interrupt_both_ranks_in_step_3(trainer):
    """As the launcher does on Ctrl-C."""
    trainer.add_callback(SignalInStep3(signal.SIGINT, ranks=[0, 1]))


def let_time_pass_on_rank_0_in_step_2_and_kill_in_step_3(trainer):
    class Clock(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if (args.process_index, state.global_step) == (0, 1):
                trainer._checkpointer._saved_at -= 3600

    trainer.add_callback(Clock())
    trainer.add_callback(SignalInStep3(signal.SIGKILL, ranks=[0, 1]))


def take_down_the_seller_of_rank_1(trainer):
    class Down:
        async def reply(self, request):
            raise Unavailable

    if trainer.args.process_index == 1:
        opponent_of(trainer).player = Down()


def reward_by_place(prompts, **others):
    return list(range(len(prompts)))


def take_turns_as_on_a_gpu(trainer):
    sampler.is_gpu = lambda device: True


def spoil_the_first_loss_of_rank_1(trainer):
    compute_loss, calls = trainer._compute_loss, count()  # TRL's, beneath the trainer's guard

    def spoiled(*args, **kwargs):
        return compute_loss(*args, **kwargs) + (torch.inf if next(calls) == 0 else 0)

    if trainer.args.process_index == 1:
        trainer._compute_loss = spoiled
