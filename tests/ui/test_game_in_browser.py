import json

import pytest
from agendas import CONTRACT_FILE
from browser import AS_SHOWN, COMMAND, HOSTILE, SCREENS, opened, status_of, traces_of
from playwright.sync_api import expect
from serving import serving
from stand_in import completion
from support import LAMP, lines

pytestmark = pytest.mark.slow


def test_a_whole_negotiation_in_the_browser(tmp_path, server):
    replies = [f"Thought: PRIVATE\nTalk: {talk}\nAction: [SELL] $70" for talk in (HOSTILE, "That is <3 & final.")]
    server.queue += map(completion, replies)
    rows = [{"title": HOSTILE, "list_price": 100, "cost": 43.21}] * 8
    (tmp_path / "lamps.json").write_text(json.dumps(rows))
    flags = [
        "--web",
        "--catalog",
        tmp_path / "lamps.json",
        "--opponent",
        server.url,
        "--output-dir",
        tmp_path / "games",
    ]
    with serving(*COMMAND, "play", *flags) as game, opened(game.url, viewport={"width": 360, "height": 700}) as page:
        answers = []

        def say(text=None):
            if text:
                page.fill("#text", text)
            with page.expect_response("**/say") as response:
                page.keyboard.press("Enter")
            answers.append(response.value.text())

        expect(page.locator("#scenario h3")).to_have_text(AS_SHOWN)
        say("I'll give you 95")
        expect(page.locator("#slip")).to_contain_text("above your budget of $80")
        say("<b id=hit>how about 45?")
        expect(page.locator("#understood")).to_contain_text("[BUY] $45")
        expect(page.locator("#turns .turn")).to_have_count(0)
        say()
        expect(page.locator("#turns .buyer")).to_contain_text("<b id=hit>how about 45?read as [BUY] $45")
        say("no")
        expect(page.locator("#turns .seller").last).to_contain_text("That is <3 & final.[SELL] $70")
        assert not any(secret in answer for answer in answers for secret in ("43.21", "4321", "PRIVATE"))
        assert status_of(game.port, "/new", "POST", Origin="http://elsewhere.invalid") == 403
        say("quit")
        say("ok, deal")
        expect(page.locator("#understood")).to_contain_text("[DEAL] $70")
        say()
        expect(page.locator("#ending")).to_contain_text("cost $43.21")
        expect(page.locator("#ending")).to_contain_text("The buyer got $10 (27%).")
        page.click("#again")
        expect(page.locator("#turns .turn")).to_have_count(0)
    assert [(each["outcome"], each["price"]) for each in lines(tmp_path / "games/episodes.jsonl")] == [("deal", 70)]


def send(page, text=None):
    if text:
        page.fill("#text", text)
    with page.expect_response("**/say"):
        page.keyboard.press("Enter")
    expect(page.locator("#again")).to_be_enabled()


@SCREENS
def test_a_tab_acts_only_on_the_game_that_it_shows(tmp_path, screen):
    role, other, offer = (
        ("buyer", "seller", "[BUY] $50") if screen["width"] > 500 else ("seller", "buyer", "[SELL] $99")
    )
    (tmp_path / "lamp.json").write_text(json.dumps([LAMP.to_row()]))
    command = [*COMMAND, "play", "--web", "--catalog", tmp_path / "lamp.json", "--output-dir", tmp_path, "--role"]
    with serving(*command, role) as game, opened(game.url, may_lose_the_server=True, viewport=screen) as page:
        second = page.context.new_page()
        second.goto(game.url)
        expect(second.locator("#brief")).to_contain_text(f"You are the {role}")
        send(page, offer)
        send(second, "no")
        expect(second.locator("#slip")).to_contain_text("has moved on")
        expect(second.locator(f"#turns .{role} .action")).to_have_text([f"read as {offer}"])

        page.bring_to_front()
        send(page, "[QUIT]")
        send(second, "no")
        page.dblclick("#again", delay=100)
        send(page, offer)
        second.click("#again")  # which would abandon the game that the first tab has begun
        expect(second.locator(f"#turns .{role} .action")).to_have_text([f"read as {offer}"])

        page.fill("#text", "quit")
        page.dblclick("#say button", delay=200)
        expect(page.locator("#understood")).to_contain_text("[QUIT]")

        game.kill()
        game.wait()
        with serving(*command, other, port=game.port):
            page.focus("#text")
            send(page)
            expect(page.locator("#slip")).to_contain_text("has moved on")
            expect(page.locator("#brief")).to_contain_text(f"You are the {other}")
    assert [each["outcome"] for each in lines(tmp_path / "episodes.jsonl")] == [f"{role}_quit"]


@SCREENS
def test_a_game_of_several_issues_ends_with_its_deal_against_the_frontier(tmp_path, screen):
    (tmp_path / "contract.yaml").write_text(CONTRACT_FILE, encoding="utf-8")
    flags = ["--web", "--game", "multi_issue", "--catalog", tmp_path / "contract.yaml", "--output-dir", tmp_path]
    with serving(*COMMAND, "play", *flags) as game, opened(game.url, viewport=screen) as page:
        expect(page.locator("#brief")).to_contain_text("7 days (worth 6)")
        send(page, "crates=0, delivery=30 days, warranty=no")  # the seller's best deal: 4 + 9 + 1.5 points
        expect(page.locator("#understood")).to_contain_text("[PROPOSE]")
        send(page)
        expect(page.locator("#ending .chart")).to_contain_text("the seller's points")
        drawn = traces_of(page.locator("#ending .chart"))
        assert drawn["deal"] == [[0, 14.5]]
        assert {(0, 14.5), (20, 0)} <= set(map(tuple, drawn["Pareto frontier"]))
        page.click("#again")
        expect(page.locator("#ending")).to_be_hidden()
