from dataclasses import replace

import pytest
from support import LAMP, Parrot, play_out, price_game

from negotiation_trl.errors import InputError
from negotiation_trl.games.price.game import PricePrompts
from negotiation_trl.games.prompts import DESCRIPTION_CHARS
from negotiation_trl.players.folders import read_record


def all_that_is_seen(product, prompts):
    buyer, seller = Parrot(["Action: [BUY] $50"]), Parrot(["Action: [SELL] $90"])
    play_out(buyer, seller, [product], price_game(prompts=prompts))
    return {"buyer": buyer.requests, "seller": seller.requests}


@pytest.mark.parametrize(
    "prompts", [PricePrompts.load("default"), PricePrompts.load("brief"), read_record("tiny").prompts]
)
@pytest.mark.parametrize(("secret", "owner", "other"), [("cost", "seller", "buyer"), ("budget", "buyer", "seller")])
def test_a_secret_changes_only_what_its_owner_sees(prompts, secret, owner, other):
    before, after = all_that_is_seen(LAMP, prompts), all_that_is_seen(replace(LAMP, **{secret: 6123}), prompts)
    assert len(before[other]) == 6
    assert before[other] == after[other]
    assert before[owner][0].messages != after[owner][0].messages


@pytest.mark.parametrize("template", ["{cost}", "{title.__class__}", "{title:{cost}}", "{}", "{", 5])
def test_a_template_cannot_reach_beyond_its_own_fields(template):
    with pytest.raises(InputError, match="buyer_opening"):
        PricePrompts.load({"buyer_opening": template})


def test_catalogue_text_is_no_template_and_a_long_description_is_cut():
    product = replace(LAMP, title="{cost}", description="x" * 5000)
    opening = price_game().opening("buyer", product)[-1].content
    assert "{cost}" in opening
    assert f" {'x' * DESCRIPTION_CHARS}…" in opening


def test_price_history_is_shown_only_when_asked_for():
    product = replace(LAMP, current_price=4567, average_price=5678)
    assert "$45.67" not in price_game().opening("buyer", product)[-1].content
    assert "$45.67" in price_game(show_price_history=True).opening("buyer", product)[-1].content
    with pytest.raises(InputError, match="current_price"):
        price_game(show_price_history=True).opening("buyer", LAMP)


def test_a_file_of_prompts_replaces_only_what_it_names(tmp_path):
    (tmp_path / "mine.yaml").write_text("buyer_system: Haggle.")
    assert PricePrompts.load(str(tmp_path / "mine.yaml")) == replace(
        PricePrompts.load("default"), buyer_system="Haggle."
    )
