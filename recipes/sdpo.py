"""Trains a model to bargain. Flags override the YAML file, and with no --config this is the quick start.

accelerate launch recipes/sdpo.py [--config FILE] [--key value ...]
"""

from negotiation_trl import NegotiationTrainer, Run


def train(run: Run) -> None:
    with run:  # checks the recipe and takes any warm start; at the end it evaluates, reports and uploads
        trainer = NegotiationTrainer(
            model=run.model,
            reward_funcs=run.reward_funcs,
            args=run.args,
            train_dataset=run.train_dataset,
            eval_dataset=run.eval_dataset,
            peft_config=run.peft_config,
            feedback_func=run.feedback_func,
            environment=run.environment,
        )
        run.train(trainer)


if __name__ == "__main__":
    train(Run("quickstart"))
