import re

import pytest
from agendas import bargain
from browser import AS_SHOWN, HOSTILE, SCREENS, opened, traces_of
from made_up_runs import group_at, make_run, make_two_arms
from playwright.sync_api import expect
from support import negotiate

from negotiation_trl import cli, evaluate
from negotiation_trl.environments.hosted import Transcript
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.multi_issue.game import MultiIssueGame
from negotiation_trl.storage.files import append_json_lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_the_report_filters_hovers_and_keeps_text_as_text(tmp_path, width, scheme):
    folders = [make_run(tmp_path / "<i id=hit>run"), tmp_path / "eval", tmp_path / "other"]
    evaluate("scripted", "scripted", "demo", episodes=1, output_dir=folders[1])
    folders[2].mkdir()
    messages = [{"role": "user", "content": "Riddle"}, {"role": "assistant", "content": f"<think>hm</think>{HOSTILE}"}]
    append_json_lines(folders[2] / "episodes.jsonl", [Transcript(0, messages, 1, [1.0], 1.0).record(step=1, group=0)])
    cli.main(["report", *map(str, folders), "--output", str(tmp_path / "report.html")])

    with opened(
        (tmp_path / "report.html").as_uri(), viewport={"width": width, "height": 800}, color_scheme=scheme
    ) as page:
        for words in ("Health warning at step 2: It fell.", AS_SHOWN, "scripted:naive"):
            expect(page.locator("#verdicts")).to_contain_text(words)
        assert not re.search("false|undefined|NaN", page.inner_text("main"))
        outcomes = page.locator("#curves .card", has_text="Outcomes")
        outcomes.scroll_into_view_if_needed()
        expect(outcomes.locator(".legendtext")).to_contain_text("<b id=hit>x</b></script>")

        page.locator("#tokens .token.less").hover()
        expect(page.locator("#tip")).to_have_text("teacher gap −1.250; the turn's advantage 0.700")
        expect(page.locator("#feedback")).to_contain_text(f"Open lower. {AS_SHOWN}")

        rows = page.locator("#list tr")
        expect(rows).to_have_count(6 + 83 + 1)
        page.select_option("#filter-run", folders[0].name)
        for name, value, count in [("step", "2", 4), ("opponent", "initial", 2), ("outcome", "deal", 1)]:
            page.select_option(f"#filter-{name}", value)
            expect(rows).to_have_count(count)
        expect(rows).to_contain_text("Kettle")
        for name in ("step", "opponent", "outcome"):
            page.select_option(f"#filter-{name}", "")
        page.fill("#filter-title", "ONERROR")
        expect(rows).to_have_count(2)
        rows.last.click()
        cards = page.locator("#group article")
        expect(cards.locator("h3")).to_have_text(["seller quit, reward 0.00", "deal at $70, reward 0.25"])
        thought = AS_SHOWN.replace("<!--", "")  # which marks thinking, as <think> does
        expect(cards.last.locator(".thought")).to_have_text(f"secret plan {thought}")
        expect(cards.last.locator(".invalid")).to_contain_text("[SELL] $1")
        cards.last.scroll_into_view_if_needed()
        expect(cards.last.locator(".chart")).to_contain_text("budget $80")
        assert cards.last.locator(".chart").evaluate("box => box.data.map(trace => trace.y)") == [[50, 70], [70], [1]]

        page.fill("#filter-title", "")
        page.select_option("#filter-run", "other")
        expect(cards).to_contain_text([AS_SHOWN])
        expect(cards.locator(".thought")).to_have_text("hm")
        expect(cards.locator(".chart")).to_have_count(0)


def test_the_report_shows_the_coachs_word_under_the_turn_that_it_is_about(tmp_path):
    folder, (dealt, left) = make_run(tmp_path / "run"), group_at(3, 3, "Coached")
    correction = {"regret": 0.25, "advice": f"Offer less. {HOSTILE}", "weight": 1.0}
    append_json_lines(folder / "episodes.jsonl", [dealt | {"coach": [None, correction]}, left | {"coach": [None]}])
    append_json_lines(folder / "metrics.jsonl", [{"step": 3, "coach/disagreement/turn_2": 0.5}])
    cli.main(["report", str(folder)])

    with opened((folder / "report.html").as_uri()) as page:
        expect(page.locator("#curves")).to_contain_text("Where the coach disagrees")
        page.select_option("#filter-coach", "disagreed")
        expect(page.locator("#list tr")).to_have_count(1)
        corrected = page.locator("#group .turn", has=page.locator(".coach"))
        expect(corrected.locator(".action")).to_have_text("[DEAL] $70")
        expect(corrected.locator(".coach")).to_have_text(f"The coach: this lost about 0.25. Offer less. {AS_SHOWN}")


def ticks(card, axis):
    card.scroll_into_view_if_needed()
    expect(card.locator(f".{axis}tick").first).to_be_visible()
    return card.locator(f".{axis}tick").all_text_contents()


@SCREENS
def test_several_runs_show_their_difference_and_their_settings_with_seeds_as_one_arm(tmp_path, screen):
    cli.main(["report", *map(str, make_two_arms(tmp_path)), "--output", str(tmp_path / "report.html")])
    with opened((tmp_path / "report.html").as_uri(), viewport=screen) as page:
        comparison = page.locator("#comparison")
        expect(comparison.locator(".verdict")).to_have_text(
            "fast (3 seeds) is better than slow (3 seeds): reward +0.400 [0.173, 0.627]"
        )
        settings = comparison.locator(".card", has_text="The settings that differ")
        expect(settings.locator("td")).to_contain_text(
            ["learning_rate", "0.001", "0.01", "prompts", "not set", "<b id"]
        )
        expect(settings.locator("td")).to_have_count(6)
        expect(settings).to_contain_text("fast pools fast-1, fast-2, fast-3")
        page.click("text=All metrics")
        expect(comparison.locator("tr", has_text="bargained_ratio")).to_be_visible()
        reward = page.locator("#curves .card").first
        assert ticks(reward, "x") == ["0", "1", "2"]
        expect(reward.locator(".legendtext")).to_have_text(["slow", "fast"])


@SCREENS
def test_a_broken_rule_is_shown_as_what_it_was_and_no_match_has_a_way_out(tmp_path, screen):
    episodes = [
        negotiate("[BUY] $50", "[SELL] $90", "[BUY] $85"),
        negotiate("[BUY] €20", "[SELL] €30", role="seller", currency="€"),
        negotiate("[BUY] $9000000"),
    ]
    append_json_lines(tmp_path / "episodes.jsonl", map(to_record, episodes))
    cli.main(["report", str(tmp_path)])
    with opened((tmp_path / "report.html").as_uri(), viewport=screen) as page:
        rows, card = page.locator("#list tr"), page.locator("#group article")

        def crossed():
            assert all(re.fullmatch(r"[$€]?\d+", each) for axis in "xy" for each in ticks(card, axis))
            return card.locator(".chart").evaluate("box => box.data.at(-1)")

        rows.last.click()
        expect(card.locator(".ended")).to_contain_text("This ended the episode: [BUY] $85 is over the budget of $80.")
        assert crossed().items() >= {"name": "broke a rule", "x": [2], "y": [85]}.items()
        rows.first.click()
        assert crossed().items() >= {"text": ["$9000000"], "y": [160]}.items()
        page.select_option("#filter-role", "seller")
        expect(card.locator(".ended")).to_contain_text("[SELL] €30 is below the cost of €40.")
        assert crossed().items() >= {"x": [1.5], "y": [30]}.items()
        expect(card.locator(".chart")).to_contain_text("cost €40")

        page.select_option("#filter-outcome", "buyer_over_budget")
        page.fill("#filter-title", "lamp")
        expect(page.locator("#matching")).to_contain_text("No episode here matches.")
        page.click("text=Clear the filters")
        expect(rows).to_have_count(3)
        expect(page.locator("#filter-title")).to_have_value("")


@SCREENS
def test_a_deal_of_several_issues_is_drawn_against_the_frontier_and_the_suite_has_its_worst_case(tmp_path, screen):
    # The buyer values food, water and firewood at 5, 4 and 3, and the seller at 3, 4 and 5.
    deals = ["food=0, water=3, firewood=3", "food=3, water=1, firewood=0"]
    episodes = [bargain(f"[PROPOSE] {terms}", "[DEAL]") for terms in deals]
    (games := tmp_path / "games").mkdir()
    append_json_lines(games / "episodes.jsonl", map(MultiIssueGame().record, episodes))
    suite = evaluate("scripted", "scripted:suite", game="multi_issue", episodes=1, limit=3, output_dir=tmp_path / "e")
    cli.main(["report", str(games), str(tmp_path / "e"), "--output", str(tmp_path / "report.html")])
    with opened((tmp_path / "report.html").as_uri(), viewport=screen) as page:
        expect(page.locator("#verdicts")).to_contain_text(f"Worst case, against {suite['worst_case']['opponent']}")
        page.select_option("#filter-run", "games")
        page.select_option("#filter-pareto", "no")
        expect(page.locator("#list tr")).to_have_count(1)
        expect(page.locator("#issues")).to_contain_text("each worth 5")
        card = page.locator("#group article")
        expect(card.locator("h3")).to_contain_text("deal at 21 points to 9, not Pareto-optimal")
        assert all(each.isdigit() for axis in "xy" for each in ticks(card, axis))
        drawn = traces_of(card.locator(".chart"))
        assert drawn["deal"] == [[21, 9]]
        assert [27, 15] in drawn["Pareto frontier"]
        assert not re.search("false|undefined|NaN", page.inner_text("main"))
