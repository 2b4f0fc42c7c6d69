"""Under `legal_moves` any model, a random one too, writes only what the rules allow, in every local sampler."""

import pytest
import torch
from models import byte_tokenizer, count_tokens, local_player, random_model
from support import LAMP, play_out

from negotiation_trl import load_catalog
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.replies import reply_parts
from negotiation_trl.games.rules import ERRORS, OTHER
from negotiation_trl.players.local.guide import allowed_ids, vocabulary_of
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.players.manner import Manner


def play(player, game="price", role="buyer", offers_in="money", count=12, **rules):
    game = make_game(game, settings := {"max_turns": 3, "role": role, **rules})
    game = make_game(game.name, settings, prompts=game.prompts.changed("brief"))
    scenarios = [game.scenario(row) for row in load_catalog("demo", game=game.name)["train"].select(range(count))]
    seated = Manner(True, offers_in).seat(player, game)
    return play_out(seated, game.script("scripted", OTHER[role]), scenarios, game)


def random_player(architecture="llama", template="smollm2", **settings):
    return local_player(random_model(architecture), byte_tokenizer(template), **{"max_tokens": 56} | settings)


def replies(episodes):
    return [reply for each in episodes for reply in each.replies]


@pytest.mark.parametrize("limit", [28, 37, 70])
@pytest.mark.parametrize("role", OTHER)
@pytest.mark.parametrize("settings", [{}, {"offers_in": "percent"}, {"currency": "€", "first_mover": "seller"}])
def test_a_random_model_breaks_no_rule_and_ends_within_its_limit(settings, role, limit):
    episodes = play(random_player(max_tokens=limit), role=role, **settings)
    assert not {each.environment.result.outcome for each in episodes} & ERRORS
    assert max(reply.token_count for reply in replies(episodes)) <= limit


def test_it_also_keeps_the_rules_of_several_issues():
    episodes = play(random_player(max_tokens=96), "multi_issue", count=24)
    assert not {each.environment.result.outcome for each in episodes} & ERRORS
    moves = {
        said.action.move.value for each in episodes for who, said in each.environment.result.public if who == "buyer"
    }
    assert moves >= {"PROPOSE", "REJECT", "QUIT"}


def test_thought_and_talk_are_free_and_are_cut_short_for_the_action():
    long = [reply for reply in replies(play(random_player(max_tokens=70), count=32)) if "\nTalk: " in reply.text]
    assert {"thought", "talk"} <= {part for reply in long for part in reply_parts(reply.text)}
    assert max(len(allowed_ids(mask)) for mask in long[0].tokens.masks if mask) > 240
    assert 62 < max(reply.token_count for reply in long) <= 70


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "smollm2", "gemma3"])
@pytest.mark.parametrize("train_thinking", [True, False])
def test_native_thinking_is_closed_in_time_for_the_action(template, train_thinking):
    episodes = play(random_player(template=template, native_thinking=True, train_thinking=train_thinking), count=4)
    assert not {each.environment.result.outcome for each in episodes} & ERRORS
    closing = byte_tokenizer().convert_tokens_to_ids("</think>")
    trained = [reply.tokens.trained[0] < reply.tokens.reply.index(closing) for reply in replies(episodes)]
    assert any(trained) == train_thinking


@pytest.mark.parametrize(
    ("name", "game"), [("tiny", "price"), ("tiny-coachable", "price"), ("tiny-trader", "multi_issue")]
)
def test_the_bundled_models_play_under_it_too(name, game):
    episodes = play(local_player(load_weights(name), load_tokenizer(name), max_tokens=96), game, count=48)
    assert not {each.environment.result.outcome for each in episodes} & ERRORS
    assert any(each.environment.result.deal for each in episodes)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "granite"])
def test_all_samplers_draw_the_same_tokens_with_the_log_probs_among_the_allowed(architecture):
    tree, plain, static = (random_player(architecture, token_tree=each) for each in (True, False, True))
    static.sampler.static = True
    first, *others = (replies(play(player, count=6)) for player in (tree, plain, static))
    for drawn in others:
        assert [(each.tokens.reply, each.tokens.masks) for each in drawn] == [
            (each.tokens.reply, each.tokens.masks) for each in first
        ]
    model = random_model(architecture)
    for turn in (reply.tokens for drawn in (first, *others) for reply in drawn):
        with torch.no_grad():
            logits = model(torch.tensor([turn.context + turn.reply])).logits[0, len(turn.context) - 1 :]
        for at, mask in enumerate(turn.masks):
            expected = mask and (logits[at, turn.reply[at]] - logits[at, allowed_ids(mask)].logsumexp(0)).item()
            assert turn.logprobs[at] == pytest.approx(expected, abs=1e-3)


def test_forced_tokens_take_no_step_and_no_token_is_read_twice_and_the_head_is_narrow():
    model, game = random_model(), make_game()
    passes, widths = count_tokens(model), []
    model.lm_head.register_forward_hook(lambda _, inputs, logits: widths.append(logits.size(-1)))
    player = Manner(True, "percent").seat(local_player(model, byte_tokenizer(), max_tokens=22), game)
    for seed in range(6):
        passes.clear()
        (episode,) = play_out(player, game.script("scripted", "seller"), [LAMP], game, seeds=[seed])
        choices, last = sum(len(turn.trained) for turn in episode.turns), episode.turns[-1]
        assert len(passes) <= 2 * choices < sum(len(turn.reply) for turn in episode.turns)
        assert sum(passes) == len(last.context) + last.trained[-1]
    assert min(widths) < 12


def test_a_sampler_that_leaves_the_grammar_is_told_how_to_keep_it():
    vocabulary = vocabulary_of(random_player().chat)
    with pytest.raises(ValueError, match="backend guidance"):
        vocabulary.guide("start: /[ab]c/").take(byte_tokenizer().convert_tokens_to_ids("z"))
