"""An interview as an OpenEnv server: a frozen respondent tells a fact only when asked about it.

python examples/questioner/server.py [--port N]
"""

import argparse
import json
import random
import re
from typing import Any

import uvicorn
from openenv.core import env_server

# For each topic, the words that make the respondent talk about it, and its possible facts.
TOPICS = {
    "city": ("city town live", "Oslo Lima Cairo Tokyo Dublin Madrid"),
    "pet": ("pet animal", "cat dog parrot rabbit turtle hamster"),
    "job": ("job work profession", "nurse baker pilot farmer teacher plumber"),
    "sport": ("sport", "tennis golf rugby hockey rowing boxing"),
    "drink": ("drink", "tea coffee milk juice water cocoa"),
    "instrument": ("instrument", "piano violin flute guitar harp trumpet"),
}
FACTS = 2  # to find in one interview, with a question for each
FOR_A_FACT = 0.25  # the step reward; the answer's grade is the share of it that is right


class Action(env_server.Action):
    question: str | None = None
    answer: dict[str, Any] | None = None


class Observation(env_server.Observation):
    text: str = ""
    topics: list[str] | None = None  # in the first one
    questions_left: int = 0
    outcome: str | None = None
    feedback: str | None = None


class Interview(env_server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **task: Any) -> Observation:
        rng = random.Random(seed)
        self._facts = {topic: rng.choice(TOPICS[topic][1].split()) for topic in rng.sample(list(TOPICS), FACTS)}
        self._untold, self._left = list(self._facts), FACTS
        return Observation(topics=list(self._facts), questions_left=self._left)

    def step(self, action: Action, **options: Any) -> Observation:
        if action.answer is not None or not self._left:
            return self._grade(action.answer)
        self._left -= 1
        words = set(re.findall("[a-z]+", (action.question or "").lower()))
        topic = next((each for each in self._untold if words & set(TOPICS[each][0].split())), None)
        if topic is None or "?" not in (action.question or ""):
            return Observation(text="I have nothing to add.", questions_left=self._left, reward=0.0)
        self._untold.remove(topic)
        return Observation(text=f"{self._facts[topic]}.".capitalize(), questions_left=self._left, reward=FOR_A_FACT)

    def _grade(self, answer: dict[str, Any] | None) -> Observation:
        right = sum(str((answer or {}).get(topic)).lower() == fact.lower() for topic, fact in self._facts.items())
        missed = f" You never asked about: {', '.join(self._untold)}." if self._untold else ""
        return Observation(
            done=True,
            reward=right / FACTS,
            outcome="no_answer" if answer is None else "right" if right == FACTS else "wrong",
            feedback=f"The right answer was {json.dumps(self._facts)}.{missed}",
        )

    @property
    def state(self) -> env_server.State:
        return env_server.State()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    app = env_server.create_fastapi_app(Interview, Action, Observation, max_concurrent_envs=64)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, log_level="warning")
