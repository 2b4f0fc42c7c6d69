"""How an evaluation is cut into batches."""

import pytest


@pytest.mark.parametrize(("asked", "repeats", "sizes"), [(7, 8, [8] * 4), (7, 3, [6, 6]), (9, 3, [9, 3])])
def test_a_batch_holds_the_whole_groups_that_fit_and_at_least_one(make_trainer, catalog, asked, repeats, sizes):
    seen = []

    def count(completions, **_):
        seen.append(len(completions))
        return [0.0] * len(completions)

    settings = {"per_device_eval_batch_size": asked, "num_generations_eval": repeats, "reward_funcs": count}
    make_trainer(**settings, opponent="scripted", max_turns=1, max_completion_length=2).evaluate(catalog["validation"])
    assert seen == sizes
