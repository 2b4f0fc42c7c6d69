"""The report and `play` in real Chromium, at a desktop's width and a phone's. All share one browser and one server."""

import os
import re
from dataclasses import replace

import pytest
from agendas import CONTRACT, bargain, issue_game
from browser import AS_SHOWN, HOSTILE, chromium, opened, served, traces_of
from lease import ROWS, Lease, ListedLease
from made_up_runs import forked_group, group_at, log_step, make_run, make_seed, make_two_arms, set_status
from playwright.sync_api import expect
from support import LAMP, Parrot, lines, negotiate, price_game

from negotiation_trl import cli, evaluate
from negotiation_trl.environments.hosted import Transcript
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.registry import make_game
from negotiation_trl.storage.files import append_json_lines
from negotiation_trl.storage.formats import EVALUATION
from negotiation_trl.ui.play import PersonsGames, game_routes
from negotiation_trl.ui.report import page as report_page

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def site():
    with served({}) as server:
        yield server


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def screen(request):
    return {"viewport": request.param, "color_scheme": "light" if request.param is DESKTOP else "dark"}


@pytest.fixture
def report(browser, screen, tmp_path):
    def open_report(*folders):
        cli.main(["report", *map(str, folders), "--output", str(tmp_path / "report.html")])
        return opened(browser, (tmp_path / "report.html").as_uri(), **screen)

    return open_report


@pytest.fixture
def play(browser, site, screen, tmp_path):
    def open_game(game, scenario, *replies):
        site.routes.update(game_routes(PersonsGames(Parrot(replies), [scenario], game, tmp_path, seed=0)))
        return opened(browser, site.url, **screen)

    return open_game


def test_a_price_is_bargained_with_controls_and_words_bind_nothing(play, tmp_path):
    replies = [f"Thought: PRIVATE\nTalk: {talk}\nAction: [SELL] $70" for talk in (HOSTILE, "That is <3 & final.")]
    with play(price_game(max_turns=3), replace(LAMP, title=HOSTILE, cost=4321), *replies) as page:
        price, turns, answers = page.get_by_label("Your price"), page.locator("#turns .turn"), []
        page.on("response", lambda response: response.url.endswith("/move") and answers.append(response))
        expect(page.locator("#scenario h3")).to_have_text(AS_SHOWN)
        price.fill("95")
        expect(page.locator("#outlook")).to_contain_text("over the budget of $80")
        expect(page.locator("#offer")).to_be_disabled()
        price.fill("45")
        expect(page.locator("#outlook")).to_have_text(
            "You get the product, and the seller $45. That is $35 below your budget."
        )
        page.fill("#talk", "<b id=hit>no deal, I quit, 60")
        for field in (price, price, page.locator("#talk"), page.locator("#talk")):
            field.press("Enter")
        expect(page.locator("#slip")).to_contain_text("Words go with your next move")
        page.dblclick("#offer", delay=150)
        expect(turns.first).to_contain_text("<b id=hit>no deal, I quit, 60[BUY] $45")

        page.locator("#decline").press("Enter")
        expect(page.locator("#last-turn")).to_contain_text("This is your last turn")
        page.keyboard.press("Enter")
        assert len(answers) == 2
        assert not any(secret in each.text() for each in answers for secret in ("43.21", "4321", "PRIVATE"))
        page.reload()
        expect(turns).to_have_count(4)
        expect(turns.last).to_contain_text("That is <3 & final.[SELL] $70")
        expect(page.locator("#on-the-table")).to_contain_text("$10 below your budget")

        stale = page.context.new_page()
        stale.goto(page.url)
        expect(stale.locator("#accept")).to_be_enabled()
        page.bring_to_front()
        page.locator("#accept").press("Enter")
        expect(page.locator("#ending")).to_contain_text("The buyer got $10 (27%).")
        page.keyboard.press("Enter")
        expect(page.locator("#ending")).to_contain_text("cost $43.21")
        page.click("#again")
        expect(turns).to_have_count(0)
        stale.click("#leave")  # which would abandon the game that the first tab has begun
        expect(stale.locator("#slip")).to_contain_text("has moved on")
    assert [(each["outcome"], each["price"]) for each in lines(tmp_path / "episodes.jsonl")] == [("deal", 70)]


def test_several_issues_are_bargained_with_steppers_and_end_against_the_frontier(play):
    with play(issue_game(), CONTRACT, "Action: [DEAL]") as page:
        expect(page.locator("#brief")).to_contain_text("7 days (worth 6)")
        page.get_by_label("Less: crates").dblclick()
        page.get_by_label("More: crates").click()
        page.get_by_label("More: delivery").click()
        page.get_by_label("warranty", exact=True).select_option("no")
        expect(page.locator("#outlook")).to_have_text(
            "The terms: you get 1 crates; the seller gets 3 crates; delivery: 30 days; warranty: no. "
            "That is worth 3 points to you, and no deal 4."
        )
        page.click("#offer")
        expect(page.locator("#ending .chart")).to_contain_text("the seller's points")
        drawn = traces_of(page.locator("#ending .chart"))
        assert drawn["deal"] == [[3, 13.5]]
        assert {(0, 14.5), (20, 0)} <= set(map(tuple, drawn["Pareto frontier"]))


def test_a_game_of_ones_own_has_controls_for_its_forms_or_else_a_text_field(play):
    game = make_game(ListedLease)
    with play(game, game.scenario(ROWS[0]), "Action: [DEAL]") as page:
        page.get_by_label("More: rent").click()
        expect(page.locator("#outlook")).to_contain_text("rent 60, pets yes. That is worth 0.45 to you")
        page.click("#offer")
        expect(page.locator("#ending")).to_contain_text("A deal on rent 60, pets yes.")

    game = make_game(Lease, {"first_mover": "seller", "max_turns": 2})
    with play(game, game.scenario(ROWS[0]), "Action: [PROPOSE] rent 120, pets no") as page:
        expect(page.locator("#on-the-table")).to_contain_text("is too dear")
        expect(page.locator("#accept")).to_be_disabled()
        page.get_by_label("Your terms").fill("cheap")
        expect(page.locator("#outlook")).to_contain_text("is no move of this game")
        page.get_by_label("Your terms").fill("rent 70, pets no")
        page.click("#offer")
        expect(page.locator("#last-turn")).to_contain_text("the last word")
        expect(page.locator("#offer")).to_be_hidden()
        page.click("#leave")
        expect(page.locator("#ending")).to_contain_text("the buyer left")


def test_the_report_filters_hovers_and_keeps_text_as_text(tmp_path, report):
    folders = [make_run(tmp_path / "<i id=hit>run"), tmp_path / "eval", tmp_path / "other"]
    evaluate("scripted", "scripted", "demo", episodes=1, output_dir=folders[1])
    folders[2].mkdir()
    messages = [{"role": "user", "content": "Riddle"}, {"role": "assistant", "content": f"<think>hm</think>{HOSTILE}"}]
    append_json_lines(folders[2] / "episodes.jsonl", [Transcript(0, messages, 1, [1.0], 1.0).record(step=1, group=0)])
    with report(*folders) as page:
        for words in ("Health warning at step 2: It fell.", AS_SHOWN, "scripted:naive"):
            expect(page.locator("#verdicts")).to_contain_text(words)
        assert not re.search("false|undefined|NaN", page.inner_text("main"))
        outcomes = page.locator("#curves .card", has_text="Outcomes")
        outcomes.scroll_into_view_if_needed()
        expect(outcomes.locator(".legendtext")).to_contain_text("<b id=hit>x</b></script>")

        page.locator("#tokens .token.less").hover()
        expect(page.locator("#tip")).to_have_text("teacher gap −1.250; the turn's advantage 0.700")
        expect(page.locator("#tokens")).to_contain_text("so the teacher did not read it70")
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


def test_a_sampled_run_is_counted_whole_and_its_filters_survive_back_and_a_reload(tmp_path, report, monkeypatch):
    folder, (dealt, left) = make_run(tmp_path / "run"), group_at(3, 3, "Coached")
    correction = {"regret": 0.25, "advice": f"Offer less. {HOSTILE}", "weight": 1.0}
    append_json_lines(
        folder / "episodes.jsonl", [each for number in range(100, 200) for each in forked_group(2, number)]
    )
    forked = [each | {"turn_advantages": [0.5, -0.25]} for each in forked_group(3, 4)]
    append_json_lines(
        folder / "episodes.jsonl", [dealt | {"coach": [None, correction]}, left | {"coach": [None]}, *forked]
    )
    monkeypatch.setattr(report_page, "MOST_BYTES", len(report_page.chart_library().encode()) + 250_000)

    with report(folder) as page:
        rows, matching = page.locator("#list tr"), page.locator("#matching")
        expect(matching).to_contain_text("412 episodes match in all")
        page.select_option("#filter-rules", "broken")
        expect(matching).to_contain_text(f"101 episodes match in all, and this page holds {rows.count()} of them")
        assert 0 < rows.count() < 20
        expect(page.locator("#filter-step option")).to_have_text(["all", "3 (1)", "2 (100)", "1 (0)"])
        expect(page.locator("#tree .branch")).to_have_text(
            [
                "turn 1 [BUY] $503 episodes part at turn 2, mean reward \u22120.08",
                "turn 2 [BUY] $70episode 1: deal at $70, reward 0.25",
                "turn 2 [BUY] $552 episodes part at turn 3, mean reward \u22120.25",
                "turn 3 [BUY] $60episode 2: deal at $60, reward 0.50",
                "turn 3 Action: [BUY] $85episode 3: buyer over budget, reward \u22121.00",
                "turn 1 [BUY] $50episode 4: seller quit, reward 0.00",
            ]
        )
        expect(page.locator("#group .chosen")).to_contain_text("parts from episode 2 at turn 3")
        expect(page.locator("#group .chosen")).to_contain_text("advantage \u22120.250")

        page.click("text=Clear the filters")
        page.select_option("#filter-coach", "disagreed")
        page.click("nav a[href='#curves']")
        page.reload()
        expect(page.locator("#filter-coach")).to_have_value("disagreed")
        expect(rows).to_have_count(1)
        corrected = page.locator("#group .turn", has=page.locator(".coach"))
        expect(corrected.locator(".action")).to_have_text("[DEAL] $70")
        expect(corrected.locator(".coach")).to_contain_text(f"lost about 0.25 in reward. Offer less. {AS_SHOWN}")
        page.go_back()
        page.go_back()
        expect(page.locator("#filter-coach")).to_have_value("")
        expect(page.locator("#filter-rules")).to_have_value("broken")
        expect(rows.first).to_contain_text("buyer over budget")


def ticks(card, axis):
    card.scroll_into_view_if_needed()
    expect(card.locator(f".{axis}tick").first).to_be_visible()
    return card.locator(f".{axis}tick").all_text_contents()


def test_several_runs_show_their_difference_and_their_settings_with_seeds_as_one_arm(tmp_path, report):
    young = make_seed(tmp_path / "young", 1, [0] * 129, step=0, state="running", learning_rate=0.1)
    set_status(young, 2, ago=900)
    with report(*make_two_arms(tmp_path), young) as page:
        comparison = page.locator("#comparison")
        expect(comparison.locator(".verdict")).to_have_text(
            [
                "fast (3 seeds) is better than slow (3 seeds): reward +0.400 [0.173, 0.627]",
                re.compile(r"^Too early to compare young .* has no held-out result from after its training began"),
            ]
        )
        expect(page.locator("#verdicts .status.notice")).to_contain_text("It has no checkpoint to resume from")
        settings = comparison.locator(".card", has_text="The settings that differ")
        expect(settings.locator("td")).to_contain_text(
            ["learning_rate", "0.001", "0.01", "0.1", "prompts", "not set", "<b id"]
        )
        expect(settings.locator("td")).to_have_count(8)
        expect(settings).to_contain_text("fast pools fast-1, fast-2, fast-3")
        page.click("text=All metrics")
        expect(comparison.locator("tr", has_text="bargained_ratio")).to_be_visible()
        reward = page.locator("#curves .card").first
        assert ticks(reward, "x") == ["0", "1", "2"]
        expect(reward.locator(".legendtext")).to_have_text(["slow", "fast", "young"])


def test_a_broken_rule_is_shown_as_what_it_was_and_no_match_has_a_way_out(tmp_path, report):
    episodes = [
        negotiate("[BUY] $50", "[SELL] $90", "[BUY] $85"),
        negotiate("[BUY] €20", "[SELL] €30", role="seller", currency="€"),
        negotiate("[BUY] $9000000"),
    ]
    append_json_lines(tmp_path / "episodes.jsonl", map(to_record, episodes))
    with report(tmp_path) as page:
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
        expect(page.locator("#matching")).to_contain_text("No episode matches.")
        page.click("text=Clear the filters")
        expect(rows).to_have_count(3)
        expect(page.locator("#filter-title")).to_have_value("")


def test_a_deal_of_several_issues_is_drawn_against_the_frontier_and_the_suite_has_its_worst_case(tmp_path, report):
    # The buyer values food, water and firewood at 5, 4 and 3, and the seller at 3, 4 and 5.
    deals = ["food=0, water=3, firewood=3", "food=3, water=1, firewood=0"]
    episodes = [bargain(f"[PROPOSE] {terms}", "[DEAL]") for terms in deals]
    (games := tmp_path / "games").mkdir()
    append_json_lines(games / "episodes.jsonl", map(to_record, episodes))
    suite = evaluate("scripted", "scripted:suite", game="multi_issue", episodes=1, limit=3, output_dir=tmp_path / "e")
    template = suite["by_opponent"]["scripted:boulware"]["metrics"]
    families = {
        f"scripted:population:family_{at}": {
            "metrics": template | {"reward": {"mean": -at / 20, "low": None, "high": None}}
        }
        for at in range(16)
    }
    worst = {"opponent": "scripted:population:family_15", "reward": {"mean": -0.75, "low": None, "high": None}}
    EVALUATION.write(tmp_path / "e", suite | {"by_opponent": suite["by_opponent"] | families, "worst_case": worst})
    with report(tmp_path / "e", games) as page:
        verdicts = page.locator("#verdicts .card").first.locator(".verdict")
        expect(verdicts).to_contain_text(
            ["Mean reward", "Worst case, against scripted:population:family_15: \u22120.750"]
        )
        expect(verdicts.last).to_be_in_viewport()
        expect(page.locator(".opponent").first).to_contain_text("Against scripted:suite")
        expect(page.locator(".by-opponent tbody tr")).to_have_count(20)
        expect(page.locator(".by-opponent td").first).to_have_text(worst["opponent"])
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


def test_a_run_is_followed_from_before_it_begins_until_it_dies_and_the_reader_keeps_their_place(
    tmp_path, browser, site, screen
):
    folder = tmp_path / "runs" / "run"
    site.routes.update(report_page.report_routes([folder]))
    with opened(browser, site.url, **screen) as page:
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
        row = page.locator("#list tr[data-key='run/None/3/3020/buyer/0']")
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

        page.route("**/changes", lambda route: route.abort())
        shows("#news", "the server does not answer")
        set_status(folder, 3, ago=300)
        site.routes.update(report_page.report_routes([folder]))  # as a server that is started again has them
        page.unroute("**/changes")
        shows("#news", "died: 3 of 9")
        expect(page.locator("#news")).to_be_in_viewport()
        expect(page).to_have_title("died: 3 of 9 steps · negotiation-trl report")
        expect(page.locator("#filter-outcome")).to_have_value("deal")
