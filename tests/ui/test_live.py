import copy
import json
import os

from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_runs import log_step, make_run, set_status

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
