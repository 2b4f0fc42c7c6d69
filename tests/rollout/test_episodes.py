import asyncio
import threading

import pytest
from support import Parrot

from negotiation_trl import Reply, Step, Unavailable
from negotiation_trl.environments.hosted import HostedEnvironment, Transcript, write_feedback
from negotiation_trl.errors import InputError
from negotiation_trl.protocols import ContextFull, Conversation
from negotiation_trl.rollout.episodes import Episode, play


def play_all(make, count=1, policy=None, max_turns=6, **options):
    policy = policy or Parrot(["Hello."])
    episodes = [Episode(HostedEnvironment(make, {"n": n}, 7, max_turns), Conversation(policy, n)) for n in range(count)]
    play(episodes, **options)
    return [episode.environment.result for episode in episodes]


class Countdown:
    def __init__(self, row, seed):
        self.n, self.left = row["n"], 3

    def reset(self):
        return Step("Go.")

    def step(self, reply):
        self.left -= 1
        return Step("Again.", 0.25, done=not self.left)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_slow_step_holds_up_no_other_episode(asynchronous):
    finished = threading.Semaphore(0)

    class Slow(Countdown):
        def step(self, reply):
            if self.n == 0 and self.left == 3:  # it ends only once the others have played all their turns
                assert all(finished.acquire(timeout=30) for _ in range(3))
            return super().step(reply)

        def close(self):
            finished.release()

    class Awaiting(Slow):
        async def step(self, reply):
            return await asyncio.to_thread(super().step, reply)

    results = play_all(Awaiting if asynchronous else Slow, count=4)
    assert [(each.reward, each.step_rewards) for each in results] == [(0.75, [0.25] * 3)] * 4


def test_the_policy_is_told_when_it_has_nothing_to_do():
    idled = threading.Event()

    class Waiting(Countdown):
        def reset(self):
            assert idled.wait(30)
            return super().reset()

    assert play_all(Waiting, idle=idled.set)[0].reward == 0.75


def test_an_environment_stays_in_one_thread_and_asynchronous_ones_in_one_loop():
    threads, loops = set(), set()

    class Watched(Countdown):
        def __init__(self, *given):
            super().__init__(*given)
            threads.add(threading.get_ident())

        async def reset(self):
            loops.add(asyncio.get_running_loop())
            return super().reset()

        def step(self, reply):
            threads.add(threading.get_ident())
            return super().step(reply)

    play_all(Watched)
    assert len(threads) == 1
    play_all(Watched)
    assert len(loops) == 1


@pytest.mark.parametrize(
    ("replies", "max_turns", "outcome", "reward"),
    [
        (["a"], 2, "timeout", 0.5),
        (["a", ContextFull()], 6, "context_full", 0.25),
        ([ContextFull()], 6, "context_full", None),
        (["a", Unavailable()], 6, "unscored", None),
    ],
)
def test_a_limit_keeps_what_was_earned_and_a_failure_scores_nothing(replies, max_turns, outcome, reward):
    (result,) = play_all(Countdown, policy=Parrot(replies), max_turns=max_turns)
    assert (result.outcome, result.reward) == (outcome, reward)


def stepping(value):
    return type("Mine", (Countdown,), {"step": lambda self, reply: value})


def test_a_reward_that_is_not_finite_leaves_the_episode_unscored():
    assert play_all(stepping(Step(reward=float("nan"), done=True)))[0].reward is None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (("text", 1.0, True), "Mine.step: it must return a `Step`"),
        (Step("x", reward=None), "reward is a number"),
        (Step(), "needs `messages`"),
        (Step({"role": "user"}), "string or a list"),
        (Step([{"role": "robot", "content": "x"}]), "`role` is 'robot'"),
        (Step("x", outcome=3), "must be text"),
    ],
)
def test_a_wrong_step_is_named(value, message):
    with pytest.raises(InputError, match=message):
        play_all(stepping(value))


def test_a_bug_in_one_environment_ends_the_run_and_closes_them_all():
    closed = []

    class Buggy(Countdown):
        def step(self, reply):
            return Step("x", 1 / self.n)

        def close(self):
            closed.append(self.n)

    with pytest.raises(ZeroDivisionError):
        play_all(Buggy, count=3)
    assert sorted(closed) == [0, 1, 2]


def test_an_environment_sees_whether_a_reply_was_cut_off():
    seen = []
    watching = type("Mine", (Countdown,), {"step": lambda self, reply: seen.append(reply) or Step(done=True)})
    play_all(watching, policy=Parrot([Reply("So", truncated=True)]))
    assert seen == [Reply("So", truncated=True)]


def attempt(text, reward, feedback=None):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]
    return Transcript(0, messages, 1, [0.0], reward, feedback=feedback)


def test_feedback_is_the_grade_or_the_environments_words_and_the_best_sibling():
    group = [attempt("five", 0.0), attempt("<think>private</think>four", 1.0), attempt("six", 0.0, "Too high.")]
    graded, best, told = (write_feedback(each, [*group, attempt("", None)]).text for each in group)
    assert "It earned 0, where attempts earned from 0 to 1.\nA better attempt went like this:\nfour\n" in graded
    assert "was the best" in best
    assert "Too high.\nA better" in told
    assert not write_feedback(group[0], [group[0], group[2]]).has_demonstration


@pytest.mark.parametrize("limit", [100, 300, 1000])
def test_a_demonstration_is_shortened_to_fit(limit):
    group = [attempt("no", 0.0), attempt("word " * 2000, 1.0)]
    feedback = write_feedback(group[0], group, limit)
    assert feedback.has_demonstration == (limit > 100)
    assert len(feedback.text) <= limit or not feedback.has_demonstration
