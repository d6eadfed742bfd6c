"""Headless Chromium, kept off the network."""

import os
import shutil
from contextlib import contextmanager

_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
LAPTOP = {"width": 1366, "height": 768}


def find_chromium():
    return os.environ.get("OPSCOPE_CHROMIUM") or next(
        filter(None, map(shutil.which, _EXECUTABLES)), None
    )


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def opened(browser, path, **options):
    """A tab on a file. Leaving it fails on any console error or any request but the file's."""
    context = browser.new_context(**{"viewport": LAPTOP, "offline": True, **options})
    tab = context.new_page()
    faults, requests = [], []
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("pageerror", lambda error: faults.append(str(error)))
    tab.on("request", lambda request: requests.append(request.url))
    try:
        tab.goto(path.as_uri())
        yield tab
    finally:
        context.close()
    assert faults == []
    assert {url.partition("#")[0] for url in requests} == {path.as_uri()}
