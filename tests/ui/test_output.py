"""`report` replaces a report, and nothing else."""

import os

import pytest
from made_up_runs import make_run
from support import error_of

from negotiation_trl.cli import main
from negotiation_trl.storage.formats import EPISODES, EVALUATION
from negotiation_trl.ui.report.page import is_report


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run")


@pytest.mark.parametrize("name", ["episodes.jsonl", "run.json", "notes.html", "quotes.txt", "link.html", "empty"])
def test_a_file_that_is_no_report_stays(run, name):
    (run / "notes.html").write_text("<!doctype html><title>Mine</title>")
    (run / "quotes.txt").write_text("It begins with <title>negotiation-trl report</title>.")
    (run / "link.html").symlink_to("episodes.jsonl")
    (run / "empty").touch()
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert "so it stays" in error_of("report", run, "--output", run / name)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_pipe_stays_and_so_does_the_name_of_a_log_that_is_not_written_yet(run):
    os.mkfifo(run / "pipe")
    assert "so it stays" in error_of("report", run, "--output", run / "pipe")
    assert "End --output with .html" in error_of("report", run, "--output", run / "eval_episodes.jsonl")


def test_a_report_is_written_again_also_through_a_link(run, tmp_path):
    main(["report", str(run)])
    (link := tmp_path / "latest.html").symlink_to(page := run / "report.html")
    page.write_bytes(page.read_bytes()[:2000])
    main(["report", str(run), "--output", str(link)])
    assert link.is_symlink()
    assert is_report(page)
    assert page.read_bytes().endswith(b"</html>")


def test_a_users_file_with_the_name_of_a_stored_one_is_told_from_it(tmp_path):
    assert EPISODES.foreign(tmp_path) == []
    EPISODES.append(tmp_path, [{"reward": 1}])
    EVALUATION.write(tmp_path, {"settings": {}})
    assert EPISODES.foreign(tmp_path) == EVALUATION.foreign(tmp_path) == []
    for stored in (EPISODES, EVALUATION):
        (tmp_path / stored.name).write_text('{"reward": 1}\n')
        assert stored.foreign(tmp_path) == [tmp_path / stored.name]
