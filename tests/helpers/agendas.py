"""Scenarios of the multi-issue game whose figures can be worked out by hand."""

from negotiation_trl.games.multi_issue.corpora import campsite
from negotiation_trl.games.multi_issue.rows import from_row
from negotiation_trl.games.registry import make_game

CAMP = from_row(campsite([5, 4, 3], [3, 4, 5], "camp"))  # food, water, firewood
CONTRACT_FILE = """\
title: Café supply
issues:
  crates: {units: 4, buyer: 3, seller: 1}
  delivery:
    options: [7 days, 14 days, 30 days]
    buyer: [6, 3, 0]
    seller: [0, 4, 9]
  warranty:
    options: [yes, no]
    buyer: [2, 0]
    seller: [0, 1.5]
no_deal: {buyer: 4, seller: 2}
"""
CONTRACT_ROW = {
    "title": "Café supply",
    "issues": [
        {"name": "crates", "units": 4, "buyer": 3, "seller": 1},
        {"name": "delivery", "options": ["7 days", "14 days", "30 days"], "buyer": [6, 3, 0], "seller": [0, 4, 9]},
        {"name": "warranty", "options": ["yes", "no"], "buyer": [2, 0], "seller": [0, 1.5]},
    ],
    "no_deal": {"buyer": 4, "seller": 2},
}
CONTRACT = from_row(CONTRACT_ROW)


def issue_game(prompts=None, persona="neutral", oracle_feedback=False, **rules):
    return make_game("multi_issue", rules, prompts=prompts, persona=persona, oracle_feedback=oracle_feedback)


def bargain(*actions, agenda=CAMP, **rules):
    episode = issue_game(**rules).begin(agenda)
    for action in actions:
        episode.submit(action if "Action" in action else f"Action: {action}")
    return episode
