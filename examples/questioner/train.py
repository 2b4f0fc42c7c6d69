"""Trains a questioner with LoRA against server.py, using nothing but the package's public names.

python examples/questioner/train.py --config examples/questioner/recipe.yaml [--url URL] [--key value ...]
"""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from trl import ModelConfig, TrlParser, get_peft_config

from negotiation_trl import NegotiationConfig, NegotiationTrainer, OpenEnvClient, json_action

TASK = "Find out my {} and my {}. Ask one short question at a time."
ANSWER_NOW = " Now give both as JSON."
# A model this small needs to be shown. These topics are none of the server's.
SHOWN = [
    *[TASK.format("name", "car"), "What is your name?", "Ada.", "What is your car?", f"Fiat.{ANSWER_NOW}"],
    '{"name": "Ada", "car": "Fiat"}',
]


@dataclass
class Server:
    url: str = "http://127.0.0.1:8000"


def to_messages(observation: dict[str, Any]) -> Any:
    if topics := observation["topics"]:
        texts = [*SHOWN, TASK.format(*topics)]
        return [{"role": ["user", "assistant"][number % 2], "content": text} for number, text in enumerate(texts)]
    return observation["text"] + ("" if observation["questions_left"] else ANSWER_NOW)


def to_action(reply: str) -> dict[str, Any] | None:
    if "{" not in reply:
        return {"question": reply}
    answer = json_action(reply)
    return None if answer is None else {"answer": answer}


if __name__ == "__main__":
    server, model, args = TrlParser((Server, ModelConfig, NegotiationConfig)).parse_args_and_config()
    trainer = NegotiationTrainer(
        model.model_name_or_path,
        args=args,
        # The server makes up each interview from the group's seed, so a row need say nothing.
        train_dataset=Dataset.from_dict({"interview": range(1000)}),
        eval_dataset=Dataset.from_dict({"interview": range(32)}),
        peft_config=get_peft_config(model),
        environment=OpenEnvClient(server.url, to_messages=to_messages, to_action=to_action),
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
