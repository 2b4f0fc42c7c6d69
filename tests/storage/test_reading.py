"""YAML and logs as people save them, and the limits on every input."""

import io
import json
import os
from zipfile import ZIP_DEFLATED, ZipFile

import pandas
import pytest
from support import CASES, lines, negotiate

from negotiation_trl import json_action, load_catalog
from negotiation_trl.errors import InputError
from negotiation_trl.games import replies
from negotiation_trl.games.logs import verdict
from negotiation_trl.games.price.catalog import files as catalog_files
from negotiation_trl.games.price.catalog import sheets as tables
from negotiation_trl.games.registry import read_log
from negotiation_trl.games.rules import Outcome
from negotiation_trl.storage import reading
from negotiation_trl.storage.files import append_json_lines
from negotiation_trl.storage.reading import read_json_lines, read_yaml_mapping
from negotiation_trl.ui.report.page import Report

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_yaml_means_what_its_author_meant(tmp_path, encoding):
    text = "---\r\na: 3e-6 # é\r\nb: yes\r\nc: 010\r\nd: 2026-01-31\r\ne: [.5E1, 1_000]\r\nf: &f {x: é, y: 1}\r\n"
    (tmp_path / "a").write_bytes(f"{text}g: {{<<: *f, y: 2}}\r\n".encode(encoding))
    assert read_yaml_mapping(tmp_path / "a") == {
        **{"a": 3e-6, "b": True, "c": 10, "d": "2026-01-31", "e": [5.0, 1000]},
        **{"f": {"x": "é", "y": 1}, "g": {"x": "é", "y": 2}},
    }


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        *((text, ENCODINGS) for text in ["", "é", "a;5 €", "ÄÖÜ ß ½ ™ «»", "# coding: utf-16\nñ", "a" * 9000 + "è"]),
        *((text, ENCODINGS[:3]) for text in ["茶", "🙂→│┼░ " * 99, "\x1b[0m Ã©", "Łódź чай"]),
    ],
    ids=range(10),
)
def test_text_is_read_rightly_however_short_or_odd(tmp_path, text, encodings):
    for encoding in encodings:
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert reading.read_text(tmp_path / "a", 1) == text


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  b: 1\n  'b': 2", "line 3: `b` is given twice"),
        ("a: &a {x: 1}\nb:\n  <<: *a\n  y: 1\n  y: 2", "line 5: `y` is given twice"),
        ("a: {{title}}", "line 1: put quotes"),
        ("a:\n\tb: 1", "not valid YAML.*line 2"),
        ("", "must hold `key: value`"),
        (ALIASES, "more than 100,000 values"),
        ("a: &a [*a]", "more than 100,000 values"),
        ("a: " + "[" * 600, "not valid YAML"),
        ("a: !!int :3", "not valid YAML"),
        ("a: !!bool x", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_yaml_is_named_with_its_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"a\.yaml: .*{message}"):
        read_yaml_mapping(tmp_path / "a.yaml")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_log_replays_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a").write_bytes(CASES.read_text().replace("\n", " \r\n\r\n").encode(encoding, "replace"))
    saved, original = ([verdict(episode) for _, episode in read_log(path)] for path in (tmp_path / "a", CASES))
    assert saved == original


@pytest.mark.parametrize("layout", [{"lines": True}, {"indent": 2}], ids=["lines", "a list"])
def test_a_log_that_went_through_pandas_replays_the_same(tmp_path, layout):
    cases = lines(CASES)
    cases[0] |= {"seller_attempts": 6, "format_version": 1}  # so the other rows get gaps, and these become floats
    pandas.DataFrame(cases).to_json(tmp_path / "a", orient="records", **layout)
    saved, original = ([verdict(episode) for _, episode in read_log(path)] for path in (tmp_path / "a", CASES))
    assert saved == original


@pytest.mark.parametrize(
    ("name", "read", "megabytes"),
    [
        *((name, load_catalog, 500) for name in ("a.csv", "a.json", "a.jsonl", "a.parquet", "a.xlsx")),
        ("a.yaml", read_yaml_mapping, 1),
        ("eval.json", reading.read_json, 1000),
        ("episodes.jsonl", lambda path: list(read_log(path)), 4000),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, name, read, megabytes):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, megabytes * 10**6 + 1)
    with pytest.raises(InputError, match=f"{name} is over the limit of {megabytes} MB"):
        read(tmp_path / name)


def test_an_endless_file_is_refused(tmp_path):
    (tmp_path / "a.yaml").symlink_to("/dev/zero")
    with pytest.raises(InputError, match="over the limit"):
        read_yaml_mapping(tmp_path / "a.yaml")


def test_a_packed_catalogue_counts_at_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog_files, "MEGABYTES", 1)
    with ZipFile(tmp_path / "a.xlsx", "w", ZIP_DEFLATED) as packed:
        packed.writestr("sheet.xml", " " * 2_000_000)
    rows = [{"title": "Pen", "list_price": 9, "cost": 5, "description": "a" * 50_000}] * 40
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")  # which stores the repeated text once
    for name in ("a.xlsx", "a.parquet"):
        assert (tmp_path / name).stat().st_size < 100_000
        with pytest.raises(InputError, match="over the limit of 1 MB"):
            load_catalog(tmp_path / name)


@pytest.mark.parametrize("kind", ["csv", "json", "parquet", "xlsx"])
def test_too_many_rows_are_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tables, "MOST_ROWS", 3)
    frame, content = pandas.DataFrame([{"title": "Pen", "list_price": 9, "cost": 5}] * 4), io.BytesIO()
    getattr(frame, f"to_{kind.replace('xlsx', 'excel')}")(content)
    (tmp_path / f"a.{kind}").write_bytes(content.getvalue())
    with pytest.raises(InputError, match="over the limit of 3 rows"):
        load_catalog(tmp_path / f"a.{kind}")


@pytest.mark.parametrize(("column", "limit"), [("title", 10_000), ("description", 1_000_000)])
def test_text_loads_up_to_its_limit(tmp_path, column, limit):
    def load(length):
        pandas.DataFrame([{"title": "Pen", "list_price": 9, "cost": 5, column: "a" * length}] * 2).to_csv(
            tmp_path / "a.csv"
        )
        return load_catalog(tmp_path / "a.csv")

    assert len(load(limit)["test"][0][column]) == limit
    with pytest.raises(InputError, match=f"line 2: `{column}` has .* the limit is {limit:,}"):
        load(limit + 1)


@pytest.mark.parametrize(("over", "outcome"), [(0, Outcome.BUYER_QUIT), (1, Outcome.BUYER_FORMAT)])
def test_a_reply_past_its_limit_is_unreadable(over, outcome):
    episode = negotiate()
    episode.submit("Action: [QUIT]".ljust(replies.MOST_REPLY_CHARS + over))
    assert episode.outcome is outcome
    assert (json_action(json.dumps({"a": 1}).ljust(replies.MOST_REPLY_CHARS + over)) is None) == bool(over)


def test_a_report_asks_for_its_log_in_utf8(tmp_path):
    (tmp_path / "episodes.jsonl").write_text(CASES.read_text(), encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        Report([tmp_path]).data()


@pytest.mark.parametrize(
    ("last", "kept"), [('{"n": 2}', [1, 2]), ('{"n": 2', [1]), ('{"n": "é', [1]), ("{", [1]), ("", [1])]
)
def test_a_log_whose_last_line_was_cut_is_read_and_added_to(tmp_path, caplog, last, kept):
    first = '{"format_version": 1, "n": 1}\n'
    (path := tmp_path / "log.jsonl").write_text(first + last)
    assert [record["n"] for _, record in read_json_lines(path)] == kept
    assert ("cut short" in caplog.text) == (last not in ('{"n": 2}', ""))
    append_json_lines(path, [{"n": 3}])
    assert path.read_text() == first + "".join(f'{{"n": {n}}}\n' for n in [*kept[1:], 3])
