import copy
import json
import os

import pytest
from browser import COMMAND, SCREENS, opened, status_of
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_runs import group_at, make_run, set_status
from serving import serving

from negotiation_trl.storage.files import append_json_lines
from negotiation_trl.ui.report.page import changes, report_routes

ITEMS = st.recursive(
    st.none() | st.integers(0, 3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["id", "name", "x"]), inner),
    max_leaves=12,
)


def applied(data, edits):
    root = [copy.deepcopy(data)]
    for edit in json.loads(json.dumps(edits)):
        parent, (*steps, key) = root, [0, *edit["path"]]
        for step in steps:
            parent = parent[step]
        if "value" in edit:
            parent[key] = edit["value"]
        else:
            parent[key][edit["at"] : edit["at"] + edit["remove"]] = edit["insert"]
    return root[0]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(ITEMS, max_size=5), st.lists(ITEMS, max_size=5))
def test_the_changes_turn_the_old_value_into_the_new(old, new):
    assert applied(old, list(changes(old, new))) == new


def log_step(folder, step, groups, title="Desk lamp"):
    episodes = [each for number in range(groups) for each in group_at(step, 1000 * step + number, title)]
    append_json_lines(folder / "episodes.jsonl", episodes)
    append_json_lines(folder / "metrics.jsonl", [{"step": step, "reward": 0.5, "outcome/deal": 0.5}])
    set_status(folder, step)


def test_a_page_is_sent_only_what_is_new_and_always_ends_up_with_the_whole(tmp_path):
    folder, page = tmp_path / "run", {"version": None, "data": None}
    routes = report_routes([folder])

    def poll(routes=routes):
        text = routes["POST", "/changes"]({"version": page["version"]})
        answer = json.loads(text)
        page.update(version=answer["version"], data=applied(page["data"], answer["changes"]))
        assert page["data"] == json.loads(routes["GET", "/report.json"]({}))
        return len(text)

    poll()
    assert page["data"]["runs"][0]["status"]["state"] == "not_begun"
    log_step(make_run(folder), 3, groups=50)
    whole, saved = poll(), (folder / "episodes.jsonl").stat().st_size
    set_status(folder, 3)  # a heartbeat
    assert poll() < 50
    log_step(folder, 4, groups=1)
    assert poll() < whole / 20
    os.truncate(folder / "episodes.jsonl", saved)  # a resume, which then plays another episode in the same place
    log_step(folder, 4, groups=1, title="Played again")
    assert poll() < whole / 20
    assert page["data"]["runs"][0]["groups"][0]["episodes"][0]["title"] == "Played again"
    assert page["data"] == json.loads(report_routes([folder])["GET", "/report.json"]({}))  # which has kept nothing
    assert poll(report_routes([folder])) > whole  # from a server that was started again


@pytest.mark.slow
@SCREENS
def test_a_run_is_followed_from_before_it_begins_until_it_dies_and_the_reader_keeps_their_place(tmp_path, screen):
    from playwright.sync_api import expect

    folder = tmp_path / "runs" / "run"
    command = [*COMMAND, "report", folder, "--serve"]
    with serving(*command) as server, opened(server.url, may_lose_the_server=True, viewport=screen) as page:
        page.clock.install()
        page.reload()

        def shows(selector, text):
            with page.expect_request("**/changes"):
                page.clock.fast_forward(3000)
            expect(page.locator(selector)).to_contain_text(text)

        expect(page.locator(".status")).to_contain_text(f"waiting for the run to begin{folder} does not exist yet")
        folder.parent.mkdir()
        log_step(make_run(folder), 3, groups=40)
        shows(".status", "running: 3 of 9 steps, about 6 min left")
        saved = (folder / "episodes.jsonl").stat().st_size

        page.click("summary:has-text('Audit')")
        page.select_option("#filter-outcome", "deal")
        page.fill("#filter-title", "lamp")
        row = page.locator("#list tr[data-key='run/None/3/3020/0']")
        row.locator("button").click()
        card = page.locator("#group article").first
        card.scroll_into_view_if_needed()
        place = [each.bounding_box()["y"] for each in (row, card)]

        # All of these come in above the reader, and the rows alone would fill the list.
        log_step(folder, 4, groups=210)
        append_json_lines(folder / "health.jsonl", [{"step": 4, "level": "warning", "message": "It fell again."}])
        append_json_lines(folder / "metrics.jsonl", [{"step": 4, "deal_rate": 0.5}])
        for name in ("episodes", "metrics", "credit"):
            with (folder / f"{name}.jsonl").open("a") as log:
                log.write('{"step": 5, "rew')
        shows("#matching", "253 episodes match")
        expect(page.locator("#verdicts")).to_contain_text("It fell again.")
        assert [each.bounding_box()["y"] for each in (row, card)] == pytest.approx(place, abs=2)
        expect(row).to_have_class("chosen")
        expect(row.locator("button")).to_be_focused()
        expect(page.locator("#verdicts details[open]")).to_have_count(1)

        page.locator("#list tr").first.click()
        os.truncate(folder / "episodes.jsonl", saved)
        set_status(folder, 3, "waiting", reason="The seller is down.")
        shows("#news", "waiting for a server: 3 of 9")
        expect(page.locator("#matching")).to_contain_text("43 episodes match")
        expect(page.locator("#group-title")).to_contain_text("step 4, a group of 2 · no longer in the list")
        set_status(folder, 3, "stopped", reason="It was interrupted.")
        shows(".status", "stopped: 3 of 9 stepsIt was interrupted.")

        assert {status_of(server.port, path) for path in ("/run.json", "/../run/episodes.jsonl")} == {404}
        assert status_of(server.port, "/report.json", Host="elsewhere.invalid") == 403
        server.kill()
        server.wait()
        shows("#news", "the server does not answer")
        set_status(folder, 3, ago=300)
        with serving(*command, port=server.port):
            shows("#news", "died: 3 of 9")
        expect(page.locator("#news")).to_be_in_viewport()
        expect(page).to_have_title("died: 3 of 9 steps · negotiation-trl report")
        expect(page.locator("#filter-outcome")).to_have_value("deal")
