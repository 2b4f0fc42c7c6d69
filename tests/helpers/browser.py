"""Real Chromium, which fails a test that logs an error or asks for anything from outside."""

import os
import shutil
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

HOSTILE = "<b id=hit>x</b></script><img src=x onerror=alert(1)><!--<script>\x1b[31m"
AS_SHOWN = HOSTILE.replace("\x1b", "\\u001b")
COMMAND = ["-m", "negotiation_trl"]
SCREENS = pytest.mark.parametrize(
    "screen", [{"width": 1280, "height": 800}, {"width": 360, "height": 700}], ids=["desktop", "phone"]
)


@contextmanager
def opened(url, may_lose_the_server=False, **settings):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.fail("Install Chromium, or name it in CHROMIUM.")
    problems = []
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=["--disable-quic"]) as browser,
    ):
        page = browser.new_context(**settings).new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
        page.goto(url)
        yield page
        assert not page.locator("#hit, img").count()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not [each for each in problems if not (may_lose_the_server and "net::ERR_" in str(each))]


def status_of(port, path, method="GET", **headers):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


def traces_of(chart):
    """The points of each trace that Plotly has drawn, by its name."""
    traces = chart.evaluate("box => box.data")
    return {each["name"]: list(map(list, zip(each["x"], each["y"], strict=True))) for each in traces}
