import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(autouse=True)
def _own_branches(tmp_path_factory, monkeypatch):
    """Equal runs share their branches, and many tests make the same run."""
    monkeypatch.setenv("FORKGYM_BRANCHES", str(tmp_path_factory.mktemp("branches")))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )


def _watched(browser, **options):
    """A page that must end without a script error, a refusal by its policy, or an outside load."""
    page, problems = browser.new_page(**options), []
    own = ("http://127.0.0.1:", "file:", "data:", "blob:")
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda asked: asked.url.startswith(own) or problems.append(asked.url))
    page.on("console", lambda said: "Security Policy" in said.text and problems.append(said.text))
    yield page
    assert not page.evaluate("window.hacked")
    page.close()
    assert problems == []


@pytest.fixture
def page(browser):
    yield from _watched(browser)


@pytest.fixture
def unguarded_page(browser):
    """A page without its Content-Security-Policy, so that it is the escaping that is tested."""
    yield from _watched(browser, bypass_csp=True)
