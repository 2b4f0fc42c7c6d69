import json

import pytest
from support import CASES, ROOT, lines, run_command

from negotiation_trl.cli import main


def printed(capsys, *arguments):
    main(list(map(str, arguments)))
    return capsys.readouterr().out


def test_catalog_prints_a_product_a_line(capsys, amazon_folder):
    rows = list(map(json.loads, printed(capsys, "catalog", amazon_folder, "--split", "test", "--json").splitlines()))
    assert len(rows) == 128
    assert rows[0] | {"title": ""} == {
        "codename": "beauty_29",
        "title": "",
        "list_price": 70,
        "budget": 56,
        "cost": 23.24,
    }


def test_catalog_summarises_each_split(capsys):
    assert [line.split()[:2] for line in printed(capsys, "catalog", "demo").splitlines()[1:3]] == [
        ["train", "517"],
        ["test", "83"],
    ]


def test_replay_prints_each_verdict_and_what_crossed_the_table(capsys):
    verdicts = list(map(json.loads, printed(capsys, "replay", CASES, "--json").splitlines()))
    assert [each["outcome"] for each in verdicts] == [case["outcome"] for case in lines(CASES)]
    assert verdicts[0]["public"][0] == {"role": "buyer", "text": "Talk: Well.\nAction: [BUY] $50"}


def test_replay_counts_changed_verdicts_and_prints_escapes_as_text(capsys, tmp_path):
    case = lines(CASES)[0] | {"reward": 0.1}
    case["product"]["title"] = "\x1b[2Jlamp"
    (tmp_path / "log.jsonl").write_text(json.dumps(case))
    text = printed(capsys, "replay", tmp_path / "log.jsonl")
    assert text.startswith("\\x1b[2Jlamp")
    assert "1 with another verdict" in text


def test_a_broken_line_is_named(capsys, tmp_path):
    (tmp_path / "log.jsonl").write_text(CASES.read_text().splitlines()[0] + "\n{\n")
    with pytest.raises(SystemExit, match="2"):
        printed(capsys, "replay", tmp_path / "log.jsonl")
    assert "log.jsonl, line 2: not valid JSON" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["configs"], ["catalog", "demo"], ["replay", CASES]]
)
def test_the_quick_commands_import_no_heavy_library(arguments):
    result = run_command("negotiation-trl", *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "negotiation_trl.cli" in imported
    assert not imported & {"torch", "transformers", "datasets", "trl"}


def test_a_shipped_config_is_listed_and_printed_by_name(capsys):
    listing = printed(capsys, "configs")
    for path in [*ROOT.glob("recipes/*.yaml"), *ROOT.glob("accelerate_configs/*.yaml")]:
        assert f" {path.stem} " in listing
        assert printed(capsys, "configs", path.stem) == path.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config quick", "Shipped are league, multi_issue, paper, quickstart"),
        ("train --accelerate_config zero9", "Shipped are cpu, multi_gpu"),
        ("train --num_processes 2", "needs an --accelerate_config"),
        ("train --max_trns 2", "Did you mean `max_turns`"),
        ("catalog demo --jsn", "unrecognized arguments: --jsn"),
    ],
)
def test_a_wrong_name_or_flag_is_refused(capsys, monkeypatch, arguments, message):
    monkeypatch.setattr("sys.argv", ["test"])
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_train_can_list_every_setting(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["test"])
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help_all"])
    listed = set(capsys.readouterr().out.replace(",", " ").split())
    assert {"--sdpo_lambda", "--learning_rate", "--columns", "--use_peft"} <= listed


def test_a_flag_may_have_hyphens_or_underscores_and_its_value_is_left_alone(capsys):
    assert printed(capsys, "catalog", "demo", "--test_split=last") == printed(
        capsys, "catalog", "demo", "--test-split", "last"
    )
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--accelerate-config=my-file"])
    assert "There is no file my-file" in capsys.readouterr().err
