"""What users type as a label stays as it was typed."""

import pytest
from agendas import issue_game

from negotiation_trl import load_catalog
from negotiation_trl.games.splits import Reading
from negotiation_trl.storage.reading import read_yaml_mapping

LABELS = [
    ["8:30", "9:00", "10:30"],
    ["16:9", "4:3", "1:1.5"],
    ["9.50", "10.00", "1e3"],
    ["on", "off", "Auto"],
    ["True", "false", "null"],
    ["007", "0x1F", "1_000"],
    ["2026-01-31", "2026-02-28 10:00:00", "+5"],
    ["title", "options", "buyer"],
]


def read(path, text):
    path.write_text(text, encoding="utf-8")
    return issue_game().catalog.read(path, Reading())[0]


@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: labels[0])
def test_options_in_yaml_stay_as_typed(tmp_path, labels):
    by_option = ", ".join(f"{label}: {points}" for label, points in zip(labels, (0, 2, 3.5), strict=True))
    issue = f"{{options: [{', '.join(labels)}], buyer: [8, 5e0, 0], seller: {{{by_option}}}, units: null}}"
    scenario = read(tmp_path / "a.yaml", f"title: 1.10\ncodename: 010\ncategory:\nissues:\n  No: {issue}\nno_deal: 1")
    assert (scenario.title, scenario.codename, scenario.category) == ("1.10", "010", "other")
    assert (scenario.issues[0].name, [*scenario.issues[0].options]) == ("No", labels)
    assert (scenario.buyer.worth, scenario.seller.worth) == (((8, 5, 0),), ((0, 2, 3.5),))
    assert load_catalog(tmp_path / "a.yaml", game="multi_issue")["train"][0]["issues"][0]["options"] == labels


def test_options_in_json_stay_as_typed(tmp_path):
    rate = '{"name": "rate", "options": [9.50, 10.00], "buyer": [2.5, 0], "seller": {"9.50": 0, "10.00": 3}}'
    crates = '{"name": "crates", "units": 2.0, "buyer": 1, "seller": 1}'
    scenario = read(tmp_path / "a.json", f'[{{"issues": [{rate}, {crates}], "no_deal": 0.5}}]')
    assert scenario.issues[0].options == ("9.50", "10.00")
    assert (scenario.buyer.worth, scenario.buyer.no_deal) == (((2.5, 0), (0, 1, 2)), 0.5)


def test_anchors_and_escaped_emoji_are_read(tmp_path):
    issues = 'issues:\n  a: &a {units: 2, buyer: 1, seller: 1}\n  b: {<<: *a, buyer: 3}\ntitle: "\\ud83d\\ude00"'
    scenario = read(tmp_path / "a.yaml", f"{issues}\nno_deal: 0")
    assert (scenario.title, scenario.buyer.worth) == ("😀", ((0, 1, 2), (0, 3, 6)))


def test_a_setting_that_is_text_stays_as_typed(tmp_path):
    (tmp_path / "a").write_text("run: 1.10\nrate: 1.10\nat: 8:30\npool: [{label: off}, {label: null}]")
    expected = {"run": "1.10", "rate": 1.1, "at": "8:30", "pool": [{"label": "off"}, {"label": None}]}
    assert read_yaml_mapping(tmp_path / "a", labels={"run", "label"}) == expected
