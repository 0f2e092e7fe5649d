"""The page is built as `make draw` builds it, and used in headless Chromium."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from support.programs import require

from singe import data

SCRIPT = str(Path(__file__).parents[2] / "examples" / "draw_digit" / "build.py")
NAMES = list("0123456789")
DESKTOP, PHONE = (1000, 700), (360, 640)

# The x and y of each point of each stroke, in a square of 100. They are not from MNIST.
DIGITS = {
    "0": [[55, 0, 30, 14, 17, 50, 22, 88, 45, 100, 70, 82, 82, 42, 74, 10, 52, 2]],
    "1": [[56, 0, 51, 48, 45, 100]],
    "2": [[20, 20, 38, 2, 64, 2, 75, 25, 55, 62, 15, 98, 50, 95, 90, 96]],
    "3": [[20, 8, 52, 0, 74, 16, 64, 38, 40, 47, 70, 54, 80, 76, 56, 98, 16, 92]],
    "4": [[30, 0, 22, 30, 12, 56, 50, 57, 85, 52], [72, 2, 68, 50, 64, 100]],
    "5": [[32, 4, 24, 44, 54, 40, 76, 58, 70, 88, 44, 100, 16, 88], [32, 4, 84, 0]],
    "6": [[66, 0, 38, 22, 20, 62, 28, 94, 56, 100, 78, 78, 70, 54, 44, 56, 24, 76]],
    "7": [[14, 4, 50, 2, 84, 0, 62, 48, 42, 100]],
    "8": [[72, 10, 48, 0, 26, 18, 44, 44, 70, 72, 52, 100, 24, 88, 34, 60, 62, 36, 74, 12]],
    "9": [[74, 10, 50, 0, 24, 16, 22, 42, 46, 48, 68, 32, 75, 10, 70, 56, 62, 100]],
}
# Left, top and size, as fractions of the pad.
LARGE, TOP_LEFT, BOTTOM_RIGHT = (0.05, 0.05, 0.9), (0.03, 0.03, 0.15), (0.7, 0.72, 0.25)


def build(folder, *arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


def address_from(built):
    assert built.returncode == 0, built.stderr
    return built.stdout.splitlines()[-1]


class Page:
    """Input goes through the DevTools protocol, so the browser treats it as a device's."""

    def __init__(self, browser, address, screen):
        self.browser, self.send = browser, browser.execute_cdp_cmd
        metrics = {"width": screen[0], "height": screen[1], "mobile": screen != DESKTOP}
        self.send("Emulation.setDeviceMetricsOverride", {**metrics, "deviceScaleFactor": 1})
        browser.get(address)
        browser.find_element(By.CSS_SELECTOR, "#bars li")  # waits for the model
        self.pad = self.box("#pad")

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
        return self.browser.execute_script(script, selector)

    def box(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")[0]

    def text(self, selector):
        return self.each(selector, "e.textContent")[0]

    def percents(self):
        return [int(text[:-1]) for text in self.each(".percent", "e.textContent") if text]

    def pixels(self):
        [rgba] = self.each("#preview", "[...e.getContext('2d').getImageData(0, 0, 28, 28).data]")
        return np.reshape(rgba[::4], (28, 28))

    def points(self, stroke, place=LARGE):
        fractions = place[:2] + np.reshape(stroke, (-1, 2)) / 100 * place[2]
        points = (self.pad["x"], self.pad["y"]) + fractions * self.pad["width"]
        return [{"x": x, "y": y} for x, y in points.tolist()]

    def touch(self, phase, *points):
        self.send("Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": points})

    def mouse(self, phase, point, button="left", device="mouse"):
        event = {"type": f"mouse{phase}", "button": button, "pointerType": device, **point}
        self.send("Input.dispatchMouseEvent", event)

    def draw(self, strokes, place=LARGE, device="mouse"):
        for stroke in strokes:
            points = self.points(stroke, place)
            if device == "touch":
                for i, point in enumerate(points):
                    self.touch("Move" if i else "Start", point)
                self.touch("End")
            else:
                for i, point in enumerate(points):
                    self.mouse("Moved" if i else "Pressed", point, device=device)
                self.mouse("Released", points[-1], device=device)

    def press_escape(self):
        self.send("Input.dispatchKeyEvent", {"type": "keyDown", "key": "Escape"})


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    options.add_argument("--headless")
    options.add_argument("--no-sandbox")  # which Chromium needs to run as root, as in CI
    options.add_argument("--disable-dev-shm-usage")  # a container's /dev/shm is small
    options.add_argument("--disable-gpu")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")  # it looks for its own updates
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given both programs, Selenium downloads neither.
    with webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver"))) as browser:
        browser.implicitly_wait(60)
        yield browser


@pytest.fixture(scope="module")
def project(shared_folder):
    """One folder for all of pytest's workers, so that only one trains."""
    folder = shared_folder / "drawn digits"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def address(project):
    """There is no run yet, so this trains the model of `make run`."""
    noted = project / "address"
    with filelock.FileLock(project / "lock"):
        if not noted.exists():
            noted.write_text(address_from(build(project)))
    return noted.read_text()


@pytest.fixture
def open_page(browser, address):
    for log in ("browser", "performance"):
        browser.get_log(log)  # empties it
    return lambda screen=DESKTOP, address=address: Page(browser, address, screen)


@pytest.mark.parametrize(
    ("device", "screen", "place", "names"),
    [
        ("mouse", DESKTOP, LARGE, "0123456789"),
        ("mouse", DESKTOP, TOP_LEFT, "147"),
        ("pen", DESKTOP, BOTTOM_RIGHT, "05"),
        ("touch", PHONE, LARGE, "26"),
        ("touch", PHONE, BOTTOM_RIGHT, "3489"),
    ],
    ids=["mouse-large", "mouse-small", "pen-small", "touch-large", "touch-small"],
)
def test_it_reads_digits(open_page, device, screen, place, names):
    page, answers = open_page(screen), ""
    for name in names:
        page.draw(DIGITS[name], place, device)
        answers += page.text("#answer")
        percents = page.percents()
        assert len(percents) == 10 and sum(percents) == pytest.approx(100, abs=5)
        assert NAMES[np.argmax(percents)] == page.text(".best .name") == answers[-1]
        page.press_escape()
    assert answers == names


def layout_of(image):
    """The longer side of the ink's box, and the ink's centre of mass."""
    rows, columns = np.nonzero(image)
    centre = [np.average(axis, weights=image[rows, columns]) for axis in (rows, columns)]
    return max(np.ptp(rows), np.ptp(columns)) + 1, np.round(centre).tolist()


def test_the_model_gets_an_image_like_those_that_it_learned_from(open_page):
    digits = data.Digits()
    sevens = [np.asarray(image)[0] for image, label in digits if label == 7][:50]
    page, images = open_page(), []
    for place in (LARGE, TOP_LEFT):
        page.draw(DIGITS["7"], place)  # its centre of mass is far from its box's centre
        images.append(page.pixels())
        page.press_escape()
    large, small = images
    assert [layout_of(seven) for seven in sevens] == [layout_of(large)] * 50
    least, most = np.percentile(np.sum(sevens, (1, 2)), [25, 75])
    assert least < large.sum() < most
    assert large.max() == 255 and len(np.unique(large)) > 20
    np.testing.assert_allclose(small, large, atol=1)


def test_probabilities_show_during_a_stroke_and_clear_removes_them(open_page):
    page = open_page()
    start, corner, end = page.points([14, 4, 84, 0, 42, 100])
    page.mouse("Moved", start, button="none")
    page.mouse("Pressed", start, button="right")
    page.mouse("Released", start, button="right")
    assert page.percents() == []

    page.mouse("Pressed", start)
    assert len(dot := page.percents()) == 10 and page.pixels().any()
    page.mouse("Moved", corner)
    page.mouse("Moved", end)
    assert page.percents() != dot and page.text("#answer") == "7"
    assert "7" not in page.text("[role=status]")
    page.mouse("Released", end)
    assert page.text("[role=status]") == f"Read as 7, at {page.percents()[7]}%."

    page.browser.find_element(By.TAG_NAME, "button").click()
    assert page.percents() == [] and page.text("#answer") == ""
    assert not page.pixels().any() and page.box("#ink")["width"] == 0


def test_a_stroke_ends_when_the_button_is_released_outside_the_pad(open_page):
    page = open_page()
    page.draw([[50, 0, 50, 125]])
    drawn = page.box("#ink")
    page.mouse("Moved", *page.points([0, 0]), button="none")
    assert page.box("#ink") == drawn and page.text("[role=status]").startswith("Read as 1")


def test_a_finger_draws_without_scrolling_and_a_second_is_ignored(open_page):
    page = open_page((360, 400))
    assert page.each("html", "e.scrollHeight > innerHeight") == [True]
    first, *others = page.points([45, 100, 48, 70, 52, 35, 56, 0])
    [palm] = page.points([100, 100])
    page.touch("Start", {**first, "id": 0})
    page.touch("Move", {**others[0], "id": 0})
    for phase, point in zip(["Start", "Move", "Move"], others, strict=True):
        page.touch(phase, {**point, "id": 0}, {**palm, "id": 1})
    page.touch("End")
    assert page.box("#pad") == page.pad
    drawn = page.box("#ink")
    assert (drawn["right"], drawn["top"]) == pytest.approx((point["x"], point["y"]), abs=1)


@pytest.mark.parametrize("screen", [(320, 568), PHONE, (640, 360), DESKTOP], ids=str)
def test_the_pad_and_the_probabilities_fit_the_screen(open_page, screen):
    page = open_page(screen)
    assert page.each("html", "e.scrollWidth") <= [screen[0]]
    assert page.pad["width"] == page.pad["height"] > 200
    for box in map(page.box, ["#pad", "#bars", "#clear"]):
        assert box["right"] <= screen[0] and box["bottom"] <= screen[1]


def test_it_loads_nothing_else_and_its_policy_forbids_that(open_page, address, tmp_path):
    page = open_page()
    page.draw(DIGITS["1"])
    log = [json.loads(entry["message"])["message"] for entry in page.browser.get_log("performance")]
    sent = [
        e["params"]["request"]["url"] for e in log if e["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in sent if not url.startswith("data:")] == [address]
    assert page.browser.get_log("browser") == []

    (tmp_path / "other.js").write_text("")
    add_script = """
        const [src, done] = arguments;
        document.addEventListener("securitypolicyviolation", () => done("refused"));
        const onload = () => done("loaded");
        document.head.append(Object.assign(document.createElement("script"), { src, onload }));
    """
    outcome = page.browser.execute_async_script(add_script, (tmp_path / "other.js").as_uri())
    assert outcome == "refused"


def test_class_names_stay_text(open_page, project, tmp_path):
    names = ["<b>0</b>", "</script><i>", "<!--", "&amp;", "\"'`${x}\\", "$wasm", "六", *NAMES[7:]]
    [run] = (project / "runs").iterdir()
    described = shutil.copytree(run, tmp_path / "named") / "classifier.json"
    described.write_text(json.dumps({**json.loads(described.read_bytes()), "classes": names}))
    page = open_page(address=address_from(build(tmp_path, "named", "--out", "site/index.html")))
    page.draw(DIGITS["1"])
    assert page.each(".name", "e.textContent") == names
    assert page.text("#answer") == names[1] and page.each("b, i", "e.tagName") == []


def test_it_takes_the_newest_finished_run_on_digits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oldest_first = [
        ("digits-old", 28, 2),
        ("digits-new", 28, 2),
        ("digits-interrupted", 28, 1),
        ("digits-larger", 32, 2),
        ("shoes-convnet", 28, 2),
    ]
    for time, (name, side, epochs) in enumerate(oldest_first):
        (run := Path("runs", name)).mkdir(parents=True)
        described = {"size": [side, side], "mean": [0.1], "training": {"epochs": 2}}
        (run / "classifier.json").write_text(json.dumps(described))
        (run / "history.json").write_text(json.dumps([{}] * epochs))
        os.utime(run / "history.json", (time, time))
    found = runpy.run_path(SCRIPT)["digits_runs"]()
    assert [run.name for run in found] == ["digits-old", "digits-new"]

    for wrong in ("runs/digits-larger", "nowhere"):
        built = build(tmp_path, wrong)
        assert built.returncode == 2 and f"{wrong} is not the folder of a run" in built.stderr
    assert not Path("build").exists()
