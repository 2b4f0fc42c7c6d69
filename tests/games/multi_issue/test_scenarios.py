"""Scenarios from a user's file and from the public settings, and people's logs."""

import copy
import json
import re

import pytest
import yaml
from agendas import CONTRACT, CONTRACT_FILE, CONTRACT_ROW, issue_game
from support import ROOT, error_of

from negotiation_trl import load_catalog
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.games.lessons import lesson_from
from negotiation_trl.games.registry import read_log
from negotiation_trl.games.splits import Reading

GAME = issue_game()


def public(name):
    if not (folder := ROOT.parent / "shared" / name).is_dir():
        pytest.skip("the public data is not beside the checkout")
    return folder


def essence(agenda):
    return agenda.issues, agenda.buyer, agenda.seller


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own.yaml", CONTRACT_FILE.encode()),
        ("own.YML", CONTRACT_FILE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("own.yaml", CONTRACT_FILE.encode("utf-16")),
        ("own.yaml", CONTRACT_FILE.encode("cp1252")),
        ("own.yaml", CONTRACT_FILE.replace("buyer: [2, 0]", "buyer: {no: 0, yes: 2}").encode()),
        ("own.yaml", yaml.safe_dump({"scenarios": [CONTRACT_ROW]}).encode()),
        ("own.json", json.dumps([CONTRACT_ROW], indent=2).encode()),
        ("own.jsonl", json.dumps(CONTRACT.to_row()).encode()),
    ],
)
def test_a_file_gives_the_same_scenario_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert GAME.catalog.read(tmp_path / name, Reading()) == GAME.catalog.read(tmp_path, Reading()) == [CONTRACT]
    assert CONTRACT.buyer.worth == ((0, 3, 6, 9, 12), (6, 3, 0), (2, 0))
    assert CONTRACT.seller.worth == ((4, 3, 2, 1, 0), (0, 4, 9), (0, 1.5))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("no_deal: {buyer: 4, seller: 2}", "", "`no_deal` is missing"),
        ("no_deal:", "nodeal:", "Did you mean `no_deal`"),
        ("{buyer: 4, seller: 2}", "{buyer: 4}", "no_deal.seller"),
        ("{buyer: 4, seller: 2}", "20", "no deal pays the buyer 20, and its best deal only 20"),
        ("units: 4", "unis: 4", "issue 'crates': Unknown key `unis`"),
        ("units: 4", "units: 0", "at least 1"),
        ("units: 4", "units: 2.5", "whole number"),
        ("units: 4", "units: 4000", "larger steps"),
        ("units: 4", "units: 4, options: [a, b]", "either `units`"),
        ("buyer: 3, ", "", "`buyer` must give its points for one unit"),
        ("[6, 3, 0]", "[6, 3]", "3 numbers, one for each option"),
        ("[6, 3, 0]", "[6, high, 0]", "must be a number"),
        ("[6, 3, 0]", "[6, .nan, 0]", "must be a number"),
        ("14 days, 30 days", "14 days, 14 Days", "could not be read back"),
        ("  warranty:", "  Crates:", "could not be read back"),
        ("  warranty:", "  crates:", "given twice"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, old, new, message):
    (path := tmp_path / "own.yaml").write_text(CONTRACT_FILE.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=rf"own\.yaml.*{message}"):
        load_catalog(path, game="multi_issue")


def test_the_settings_and_the_rows_of_the_other_game_are_refused(tmp_path):
    with pytest.raises(InputError, match="`columns` is for a catalogue of products"):
        load_catalog("demo", game="multi_issue", columns="title=Name")
    with pytest.raises(InputError, match="no scenarios at amazon"):
        load_catalog("amazon", game="multi_issue")
    with pytest.raises(InputError, match="This is a product"):
        GAME.scenario({"title": "Lamp", "list_price": 5, "cost": 1})
    flags = ["--game", "multi_issue", "--currency", "€", "--output-dir", tmp_path]
    assert "`currency` is a setting of the price game" in error_of("play", *flags)


def test_a_lone_scenario_fills_every_split_and_survives_a_dataset(caplog):
    catalog = load_catalog([CONTRACT_ROW], game="multi_issue")
    assert {name: len(each) for name, each in catalog.items()} == {"train": 256, "test": 32}
    assert essence(GAME.scenario(catalog["test"][0])) == essence(CONTRACT)
    assert "only one scenario" in caplog.text


def test_no_test_scenario_is_trained_on_in_any_catalogue():
    splits = [GAME.catalog.split(name, Reading(validation_size=4)) for name in ("demo", "casino", "item_pools")]
    tested = {essence(each) for split in splits for each in split["test"]}
    assert not tested & {essence(each) for split in splits for name in ("train", "validation") for each in split[name]}
    assert not {*map(essence, splits[0]["train"])} & {*map(essence, splits[0]["validation"])}
    assert len({essence(each) for part in splits[1].values() for each in part}) == 36
    for agenda in splits[2]["test"]:
        assert (agenda.buyer.most, agenda.seller.most, agenda.points(None)) == (10, 10, [0, 0])


def test_the_public_item_pools_are_read():
    first, *others = GAME.catalog.read(public("item-pools"), Reading())
    assert [issue.units for issue in first.issues] == [1, 2, 3]
    assert first.points((1, 0, 0)) == [8, 6]
    assert len(others) == 999


def dialogue(*messages):
    def message(who, text):
        if isinstance(text, str):
            return {"id": f"mturk_agent_{who}", "text": text, "task_data": {}}
        own, other = (
            {name: str(abs(turn - n)) for name, n in zip(["Firewood", "Food", "Water"], text, strict=True)}
            for turn in (0, 3)
        )
        return {
            "id": f"mturk_agent_{who}",
            "text": "Submit-Deal",
            "task_data": {"issue2youget": own, "issue2theyget": other},
        }

    ranks = [["Firewood", "Water", "Food"], ["Food", "Water", "Firewood"]]
    people = {
        f"mturk_agent_{number}": {"value2issue": dict(zip(["High", "Medium", "Low"], order, strict=True))}
        for number, order in zip((2, 1), ranks, strict=True)
    }
    return {"dialogue_id": 7, "chat_logs": [message(*each) for each in messages], "participant_info": people}


TALKS = dialogue(
    *[(2, "Hello!"), (2, "Action: [QUIT]"), *[(1, "Food, please."), (2, "Hm.")] * 9],
    *[(1, (3, 3, 3)), (2, "Reject-Deal"), (2, (3, 0, 1)), (1, "Accept-Deal")],
)


def replayed(tmp_path, capsys, dialogues, *flags):
    (tmp_path / "people.json").write_text(json.dumps(dialogues))
    main(["replay", str(tmp_path), "--game", "multi_issue", *flags])
    return capsys.readouterr().out.splitlines()


def test_people_write_in_any_order_and_their_points_come_from_the_deal(tmp_path, capsys):
    misreported = copy.deepcopy(TALKS)
    for person in misreported["participant_info"].values():
        person["outcomes"] = {"points_scored": 1}
    dialogues = [misreported, dialogue((1, "Hi"), (2, "Walk-Away")), dialogue((1, "Hi"))]
    lines = map(json.loads, replayed(tmp_path, capsys, dialogues, "--json"))
    assert [(each["outcome"], each["points"], each["pareto_optimal"]) for each in lines] == [
        ("deal", [23, 19], True),
        ("seller_quit", [5, 5], False),
        ("unfinished", None, False),
    ]
    assert replayed(tmp_path, capsys, dialogues)[-1].endswith("1 with another verdict than the log's.")


def test_a_log_that_cannot_be_right_or_is_of_another_game_is_refused(tmp_path, capsys):
    for broken, message in [
        (dialogue((1, "Accept-Deal")), "message 1: .* no move that could be made"),
        (dialogue((1, (4, 0, 0))), "message 1"),
        (dialogue((3, "Hi")), "`id` is 'mturk_agent_3'"),
        ({"product": {}, "turns": []}, "episode of the game 'price'"),
    ]:
        with pytest.raises(SystemExit):
            replayed(tmp_path, capsys, [broken])
        assert re.search(message, capsys.readouterr().err)
    (tmp_path / "people.json").write_text(json.dumps([TALKS]))
    assert "pass its --game" in error_of("replay", tmp_path)


def test_a_warm_start_learns_from_people_in_the_games_own_turns(tmp_path):
    (tmp_path / "people.json").write_text(json.dumps([TALKS]))
    ((_, episode),) = read_log(tmp_path, game="multi_issue")
    replies = [each.content for each in lesson_from(episode, "seller", GAME).messages if each.role == "assistant"]
    assert (len(replies), replies[1]) == (11, "Talk: Hm.\nAction: [REJECT]")
    assert replies[-1] == "Action: [PROPOSE] food=0, water=1, firewood=3"


@pytest.mark.slow
def test_all_of_casino_replays_to_the_points_that_were_recorded(capsys):
    folder = public("casino")
    main(["replay", str(folder), "--game", "multi_issue", "--json"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    people = [
        each["participant_info"] for path in sorted(folder.glob("*.json")) for each in json.loads(path.read_bytes())
    ]
    assert [each["points"] for each in lines] == [
        [each[f"mturk_agent_{number}"]["outcomes"]["points_scored"] for number in (1, 2)] for each in people
    ]
    deals = [each["pareto_optimal"] for each in lines if each["outcome"] == "deal"]
    assert (len(lines), len(deals), round(sum(deals) / len(deals), 3)) == (1030, 1005, 0.674)
    assert len({*map(essence, GAME.catalog.read(folder, Reading()))}) == 36


def test_item_pools_are_read_however_a_spreadsheet_has_separated_them(tmp_path):
    (path := tmp_path / "pools.txt").write_text('1,2,3 8,1,0 4,0,2\n"1";"2";"3 8";1;0 4;0;2\n;;;\n')
    plain, saved = GAME.catalog.read(path, Reading())
    assert essence(plain) == essence(saved)
