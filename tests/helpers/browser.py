"""The pages' server in this process, and real Chromium, which fails a test that logs an error or asks for more."""

import os
import shutil
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from threading import Thread
from types import SimpleNamespace

import pytest

from negotiation_trl.ui.server import listen, server_of

HOSTILE = "<b id=hit>x</b></script><img src=x onerror=alert(1)><!--<script>\x1b[31m"
AS_SHOWN = HOSTILE.replace("\x1b", "\\u001b")


@contextmanager
def served(routes):
    """`routes` may be changed meanwhile."""
    (listener, url), server = listen("127.0.0.1", 0), server_of(routes)
    thread = Thread(target=server.run, args=[[listener]])
    thread.start()
    try:
        yield SimpleNamespace(url=url, port=int(url.rpartition(":")[2]), routes=routes)
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.fail("Install Chromium, or name it in CHROMIUM.")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=["--disable-quic"]) as browser,
    ):
        yield browser


@contextmanager
def opened(browser, url, **settings):
    problems = []
    with browser.new_context(**settings) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
        page.goto(url)
        yield page
        assert not page.locator("#hit, img").count()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not [each for each in problems if "net::ERR_FAILED" not in str(each)]  # as a test cuts the line


def status_of(port, path, method="GET", body=None, **headers):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers)
        return connection.getresponse().status


def traces_of(chart):
    """The points of each trace that Plotly has drawn, by its name."""
    traces = chart.evaluate("box => box.data")
    return {each["name"]: list(map(list, zip(each["x"], each["y"], strict=True))) for each in traces}
