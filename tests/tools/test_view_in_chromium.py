import base64
import re
import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright
from support import Speaker, tool_call
from viewed_runs import add_step, graded_by_tools, new_run, viewing

from whiffletree.harness_space.space import STANDARD
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.task import Task, Verdict

pytestmark = pytest.mark.slow

MARKUP = "<img id=planted src=planted.png onerror='window.ran=1'><script>window.ran=1</script>"
SVG = """<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="top.ran=1">
<script>fetch("/planted")</script><image href="/planted.png"/></svg>"""
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def played(renderer):
    """A real episode, long enough to be compacted, with markup wherever it can have any."""

    class Painter:
        id = MARKUP

        async def run(self, prompt, sandbox, endpoint):
            files = {"a.png": PNG, "b.svg": SVG.encode(), f"{MARKUP}.html": MARKUP.encode()}
            for path, data in files.items():
                await sandbox.write(path, data)
            return await STANDARD.harness("00020").run(prompt, sandbox, endpoint)

    async def verifier(sandbox, last_message):
        return Verdict(0.0, MARKUP)

    lines = [tool_call("execute_bash", command=f'echo "{MARKUP}" {at}') for at in range(5)]
    job = Job(Task(MARKUP, MARKUP, verifier), Painter(), 0)
    return Runner(renderer, RolloutConfig()).sample(
        [job], Speaker(renderer, *lines, "Summary.", MARKUP)
    )[0]


@pytest.fixture(scope="module")
def browser(played):  # `played` first, as it cannot run inside Playwright's event loop
    path = shutil.which("chromium")
    assert path, "install Debian's chromium"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1400, "height": 800}) as context:
        page, errors, asked = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Policy" in said.text and errors.append(said.text))
        context.on("request", lambda request: asked.append(request.url))
        yield page
        assert not errors
        origin = re.match(r"http://127\.0\.0\.1:\d+/", asked[0])[0]
        assert [url for url in asked if not url.startswith(origin) or "planted" in url] == []


def test_markup_stays_text_on_every_page(page, played, tiny_folder, tmp_path):
    folder = new_run(tmp_path, tiny_folder, model=MARKUP)
    add_step(folder, 1, [played, replace(played, reward=None, failure=MARKUP)])
    folder.metrics.append({"step": 2, MARKUP: 1})
    places = {
        "overview": ["#about", ".pairs"],
        "heat": [".heat tbody th", ".turned:not(.margin)", ".causes"],
        "episodes": [".rows .row"],
        "episode&at=step-000001/1&raw=1": [".verdict", ".message"],
        "episode&at=step-000001/0": [
            *("h1", ".message.user", ".message.tool", ".tokens", ".tool-call", ".verdict"),
            *(".file h3", ".file pre"),
        ],
    }
    with viewing(folder) as url:
        for address, selectors in places.items():
            page.goto(f"{url}/#page={address}")
            for selector in selectors:
                expect(page.locator(selector, has_text=MARKUP).first).to_be_visible()
            assert page.locator("#planted, body script").count() == 0
        page.locator("h1 + a").hover()
        expect(page.locator("#tip")).to_have_text(MARKUP)
        for image, width in zip(page.locator(".file img").all(), (1, 9), strict=True):
            expect(image).to_have_js_property("naturalWidth", width)
        with page.expect_download() as saving:  # as if the SVG were opened by itself
            page.evaluate("location = document.querySelector('img[alt=\"b.svg\"]').src")
        assert saving.value.path().read_text() == SVG
        assert page.evaluate("window.ran") is None


def test_an_episode_shows_its_forks_roles_and_log_probs(page, played, tiny_folder, tmp_path):
    first = played.calls[0]
    sure_then_not = replace(first, logprobs=[0.0, -6.0, *first.logprobs[2:]])
    add_step(
        folder := new_run(tmp_path, tiny_folder),
        1,
        [replace(played, calls=(sure_then_not, *played.calls[1:])), replace(played, reward=1.0)],
    )
    with viewing(folder) as url:
        page.goto(f"{url}/#page=episode&at=step-000001/0")
        expect(page.locator(".node .fork").last).to_have_text("compacted")
        expect(page.locator(".node.trained")).to_have_count(6)
        expect(page.locator(".node.sampled")).to_contain_text("summary")
        tokens = page.locator(".tokens span")
        shades = [
            tokens.nth(at).evaluate("e => getComputedStyle(e).backgroundColor") for at in (0, 1)
        ]
        assert shades[0].endswith("/ 0)") and "/" not in shades[1]
        tokens.nth(1).hover()
        expect(page.locator("#tip")).to_contain_text("log-prob -6.000")
        page.locator(".node", has_text="reply 7").click()
        expect(page.locator(".card.chosen h2")).to_be_in_viewport()
        page.keyboard.press("p")
        expect(page.locator(".card.chosen h2")).to_contain_text("Call 6summarynot trained")
        page.locator(".group circle.passed").click()
        expect(page.locator(".episode-head .mark")).to_have_text("1")


def test_a_live_run_updates_and_keeps_the_readers_place(page, tmp_path):
    with viewing(folder := new_run(tmp_path)) as url:
        page.goto(f"{url}/#page=episodes")
        expect(page.locator(".empty")).to_be_visible()
        add_step(folder, 1, graded_by_tools(200))
        expect(page.locator(".list-head")).to_contain_text("200 episodes")
        page.keyboard.type("/sum")
        page.locator("main").evaluate("main => main.scrollTo(0, 2600)")
        row = page.locator("[data-key='step-000001/110']")
        place = row.bounding_box()
        add_step(folder, 2, graded_by_tools(300))
        expect(page.locator(".list-head")).to_contain_text("500 episodes")
        assert row.bounding_box() == place
        expect(page.locator("[name=search]")).to_be_focused()
        expect(page.locator("[name=search]")).to_have_value("sum")
    expect(page.locator("#status")).to_have_text("the server is gone")


def test_ten_thousand_episodes_can_be_followed_from_an_effect_to_a_transcript(page, tmp_path):
    add_step(folder := new_run(tmp_path), 1, graded_by_tools(100))
    for step in range(2, 101):
        shutil.copytree(folder.shard("step-000001"), folder.shard(f"step-{step:06}"))
    with viewing(folder) as url:
        page.goto(url)
        expect(page.locator(".tiles")).to_contain_text("10,000")
        page.keyboard.press("3")
        expect(page.locator(".finding")).to_have_text("Loses 100 points with opaque tool names.")
        page.keyboard.press("2")
        page.get_by_label(re.compile(r"^sum-0 in 00000\s100 of 100 passed")).click()
        expect(page.locator(".list-head")).to_contain_text("100 episodes · 100.0% passed")
        for key in "j", "j", "Enter", "t":
            page.keyboard.press(key)
        page.reload()
        expect(page.locator(".episode-head")).to_contain_text(re.compile("step 99 .*2 of 100"))
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 23)")
        page.keyboard.press("Escape")
        expect(page.locator(".row[aria-current]")).to_contain_text("step 99")


def test_a_real_run_has_its_curves_and_evaluations(page, smoke_run):
    with viewing(RunFolder(smoke_run[0])) as url:
        page.goto(url)
        expect(page.locator(".large .line")).to_be_attached()
        page.locator(".large .evaluation circle").last.click()
        expect(page.locator("[name=scope]")).to_have_value(re.compile("eval-final"))
        page.locator(".rows .row").first.click()
        expect(page.locator(".tokens").first).to_be_visible()
