"""Trains a model to bargain. Flags override the YAML file, and with no --config this is the quick start.

accelerate launch recipes/sdpo.py [--config FILE] [--key value ...]
"""

from pathlib import Path

from trl import get_peft_config

from negotiation_trl import NegotiationTrainer
from negotiation_trl.run.launch import finish, prepare
from negotiation_trl.run.printing import print_briefly
from negotiation_trl.run.recipe import Recipe, load_datasets, load_functions, parse_recipe
from negotiation_trl.terminal import exit_on_input_error


def train(recipe: Recipe) -> None:
    functions = load_functions(recipe)
    train_dataset, held_out = load_datasets(recipe)
    model, args = prepare(recipe, train_dataset, held_out, functions)  # includes the warm start

    trainer = NegotiationTrainer(
        model=model,
        reward_funcs=functions.reward_funcs,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=held_out,
        peft_config=get_peft_config(recipe.model),
        feedback_func=functions.feedback_func,
        environment=functions.environment,
    )
    print_briefly(trainer)
    if held_out is not None and not args.resume_from_checkpoint and not args.eval_on_start:
        trainer.evaluate()
    trainer.train()
    finish(trainer)  # saves, evaluates, and uploads if asked to


if __name__ == "__main__":
    with exit_on_input_error():
        train(parse_recipe(default=Path(__file__).with_name("quickstart.yaml")))
