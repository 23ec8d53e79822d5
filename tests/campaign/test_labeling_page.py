"""Tests of the labelling page, each in Chromium and in Firefox."""

import csv
import io
import json
from datetime import UTC, datetime

import numpy as np
import pytest
from browsers import start_chromium, start_firefox
from files import create_flat_image, save_image
from labs import create_patch_directory
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from pathal.campaign.crops import extract_patch_crops, extract_point_crops
from pathal.campaign.labeling_page import Question, render_labeling_page
from pathal.campaign.state import Location
from pathal.campaign.train import train_campaign
from pathal.datasets import Entry

SHORTCUT_KEYS = {"tumor": "1", "stroma": "2", "background": "3"}
INSTRUMENTATION = """
    const log = Object.assign(document.documentElement.dataset, { clock: 0, errors: "" });
    performance.now = () => Number(log.clock);
    addEventListener("error", (event) => (log.errors += event.message));
"""


@pytest.fixture(scope="module", params=[start_chromium, start_firefox], ids=["chromium", "firefox"])
def browser_and_downloads(request, tmp_path_factory):
    download_directory = tmp_path_factory.mktemp("downloads")
    with request.param(download_directory) as browser:
        browser.set_window_size(1280, 800)
        yield browser, download_directory


class PageDriver:
    """Operates the labelling page, whose `performance.now` advances only in `advance_clock`."""

    def __init__(self, browser, download_directory, directory):
        self.browser, self.download_directory = browser, download_directory
        self.directory = directory

    def open_file(self, path):
        self.browser.get(path.as_uri())
        self.inject_script(INSTRUMENTATION)
        return path

    def open_points(self, choices=tuple(SHORTCUT_KEYS), count=4):
        """Open a page of `count` points on a uniform image, with separate browser storage."""
        image = save_image(self.directory / "a.bmp", create_flat_image(1000, 200))
        points = [Location(patient="a", slide="a", x=750 + i, y=50) for i in range(count)]
        crops = extract_point_crops(points, [Entry("a", "a", image, mpp=0.5)], 0.5)
        return self.open_questions(points, crops, choices)

    def open_questions(self, locations, crops, choices):
        questions = [Question(item.slide, item.x, item.y, "hash") for item in locations]
        path = self.directory / "label.html"
        html = render_labeling_page("Batch 1", [str(path)], questions, crops, choices)
        path.write_text(html, encoding="utf-8")
        return self.open_file(path)

    def inject_script(self, source):
        script = "document.body.appendChild(document.createElement('script')).text = arguments[0]"
        self.browser.execute_script(script, source)

    def find_element(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def get_texts(self, selector):
        return [element.text for element in self.browser.find_elements(By.CSS_SELECTOR, selector)]

    def click_element(self, selector):
        self.find_element(selector).click()

    def wait_until(self, predicate):
        return WebDriverWait(self.browser, 30, 0.02).until(lambda _: predicate())

    def start_session(self, name="A. Reader", button="#start"):
        self.find_element("#name").clear()
        self.find_element("#name").send_keys(name)
        self.click_element(button)

    def advance_clock(self, milliseconds=1000):
        self.browser.execute_script(f"document.documentElement.dataset.clock -= -{milliseconds}")

    def press_keys(self, *keys, delay_ms=1000):
        for key in keys:
            self.advance_clock(delay_ms)
            ActionChains(self.browser).send_keys(key).perform()

    def dispatch_key(self, **event):
        """Send a key event that WebDriver's US keyboard cannot produce."""
        self.advance_clock()
        script = "document.body.dispatchEvent(new KeyboardEvent('keydown', arguments[0]))"
        self.browser.execute_script(script, event | {"bubbles": True})

    def download_answers(self, name="answers.csv"):
        self.click_element("#save")
        return self.confirm_download(name)

    def confirm_download(self, name="answers.csv"):
        """Wait for the download, move the file to `name`, confirm, and return the CSV rows."""
        path = self.download_directory / self.find_element("#file-name").text
        self.wait_until(lambda: list(path.parent.iterdir()) == [path] and path.stat().st_size)
        (self.directory / name).parent.mkdir(exist_ok=True)
        text = path.move(self.directory / name).read_text("utf-8-sig")
        self.advance_clock()
        self.click_element("#confirm-download")
        return list(csv.DictReader(text.splitlines()))

    def has_unload_warning(self):
        script = "return !window.dispatchEvent(new Event('beforeunload', {cancelable: true}))"
        return self.browser.execute_script(script)


@pytest.fixture
def page(browser_and_downloads, tmp_path):
    page = PageDriver(*browser_and_downloads, tmp_path)
    yield page
    assert not page.find_element("html").get_attribute("data-errors")


def test_labeling_page_exports_answers_that_campaign_imports(lab, page):
    suggestions, start_time = lab.run_suggest(6, "point"), datetime.now(UTC).replace(microsecond=0)
    path = page.open_file(lab.output_directory / "label.html")
    questions = json.loads(page.find_element("#batch").get_property("textContent"))["questions"]
    points = [(question["slide"], question["x"], question["y"]) for question in questions]
    assert set(points) == set(zip(suggestions.slide, suggestions.x, suggestions.y, strict=True))
    classes = [lab.get_true_class(*point) for point in points[:5]]
    page.press_keys(f"A. Reader{Keys.ENTER}", "0", Keys.LEFT)  # goes back to correct the answer
    page.press_keys(*(SHORTCUT_KEYS[name] for name in classes[:3]))
    page.open_file(path)
    page.click_element("#annotators button")
    assert page.find_element("#count").text == "4 of 6"
    page.press_keys(*(SHORTCUT_KEYS[name] for name in classes[3:]), "0", Keys.ENTER)
    rows = page.confirm_download("answers/a.csv")

    assert [(row["slide"], int(row["x"]), int(row["y"])) for row in rows] == points
    assert [row["class"] for row in rows] == [*classes, "cannot tell"]
    assert [float(row["seconds"]) for row in rows] == [2, 1, 1, 1, 1, 1]
    times = [start_time, *(datetime.fromisoformat(row["answered_at"]) for row in rows)]
    assert times == sorted(times)
    assert {(row["annotator"], row["choices"], row["decision"]) for row in rows} == {
        ("A. Reader", "tumor|stroma|background", "")
    }
    assert not page.browser.execute_script("return performance.getEntriesByType('resource').length")
    assert len(train_campaign(lab.directory, {}).labels.points) == 5


def test_ties_page_resolves_patch_ties_with_markup_in_class_names(tmp_path, create_lab, page):
    names = ['</script><img src=x onerror="alert(1)">', "=CD8+ & é; 50%"]
    lab, header = create_lab(create_patch_directory(tmp_path, 2)), "slide,class,annotator"
    lab.write_answers("a.csv", header, "pink/pink-0.png,none of these,AB")
    lab.write_answers("b.csv", header, f'pink/pink-0.png,"{names[1]}",CD')
    lab.run_suggest(1, openset={"targets": names})
    assert (lab.output_directory / "ties.csv").read_text("utf-8").splitlines() == [
        "slide,x,y,annotator,vote",
        "pink/pink-0.png,0,0,AB,none of these",
        f"pink/pink-0.png,0,0,CD,'{names[1]}",
    ]
    assert f"Decide them in {lab.output_directory / 'ties.html'}" in lab.output_text
    page.open_file(lab.output_directory / "ties.html")
    page.start_session("EF")
    assert page.find_element("#votes").text == f"AB: none of these · CD: {names[1]}"
    assert page.get_texts("#choices span")[:2] == names
    page.advance_clock()
    page.click_element("#choices button:nth-child(2)")
    [row] = page.download_answers("answers/c.csv")
    assert (row["class"], row["decision"]) == (f"'{names[1]}", "yes")
    lab.run_suggest(1)
    assert not list(lab.output_directory.glob("ties.*"))
    assert train_campaign(lab.directory, {}).labels.counts.sum(0).tolist()[:2] == [0, 1]


def test_labeling_page_ignores_double_taps_and_held_keys(page):
    page.open_points()
    page.start_session()
    for delay_ms in (1000, 250):
        page.advance_clock(delay_ms)
        page.click_element("#choices button")
    page.press_keys("2")
    page.press_keys("2", delay_ms=250)
    for is_repeat in (False, True):
        page.dispatch_key(key="3", repeat=is_repeat)
    assert [row["class"] for row in page.download_answers()] == ["tumor", "stroma", "background"]


def test_labeling_page_stores_answers_per_annotator_and_supports_renaming(page):
    path = page.open_points()
    page.start_session("AB")
    page.press_keys("1", "1")
    page.open_file(path)
    assert not page.find_element("#question").is_displayed()
    assert not page.find_element("#name").get_property("value")
    page.start_session("Cd typo")
    page.press_keys("2")
    page.click_element("#annotator")
    page.press_keys(f"CD{Keys.ENTER}")
    assert "another person, or a correction" in page.find_element("#welcome-error").text
    page.start_session("ab", "#rename")
    assert "AB already has answers" in page.find_element("#welcome-error").text
    page.start_session("CD", "#rename")
    [row] = page.download_answers()
    assert (row["annotator"], row["class"]) == ("CD", "stroma")
    page.open_file(path)
    assert set(page.get_texts("#annotators button")) == {
        "Continue as AB (2 answered, not saved)",
        "Continue as CD (1 answered)",
    }


def test_labeling_page_resumes_from_saved_file_after_move(page, tmp_path):
    path = page.open_points(['a, "b"', "=c"])
    page.start_session("Ünal, B.")
    page.press_keys("1", "1")
    page.download_answers("old.csv")
    page.press_keys(Keys.LEFT, "2")
    expected = page.download_answers("new.csv")
    page.inject_script("localStorage.clear()")  # only Firefox loses the storage of a moved file
    page.open_file(path.rename(tmp_path / "moved.html"))
    rescanned = (tmp_path / "new.csv").read_bytes().replace(b",hash,", b",other,")
    (tmp_path / "other.csv").write_bytes(rescanned)
    page.find_element("#answers-file").send_keys(str(tmp_path / "other.csv"))
    page.wait_until(lambda: "not saved by this page" in page.find_element("#welcome-error").text)
    for name in ("new.csv", "old.csv"):
        page.find_element("#answers-file").send_keys(str(tmp_path / name))
        page.wait_until(page.find_element("#annotator").is_displayed)
        page.click_element("#annotator")
    assert page.get_texts("#annotators button") == ["Continue as Ünal, B. (2 answered)"]
    page.click_element("#annotators button")
    assert page.download_answers() == expected
    assert [row["class"] for row in expected] == ['a, "b"', "'=c"]


def test_labeling_page_is_unsaved_until_download_is_confirmed(page):
    page.open_points(count=1)
    page.start_session()
    assert not page.has_unload_warning()
    page.inject_script("HTMLAnchorElement.prototype.click = () => {}")  # blocks downloads
    page.press_keys("1", Keys.ENTER)
    assert ",tumor,A. Reader," in page.find_element("#file-text").get_property("value")
    page.click_element("#confirm-download")  # the second tap of a double tap
    page.click_element("#cancel-download")
    assert "not saved" in page.find_element("#saved-note").text and page.has_unload_warning()
    page.press_keys(Keys.ENTER)
    page.advance_clock()
    page.click_element("#confirm-download")
    assert (
        page.find_element("#saved-note").text.startswith("Saved") and not page.has_unload_warning()
    )


def test_labeling_page_handles_shortcuts_on_any_keyboard_layout(page):
    page.open_points(list("123456789abc"), count=8)
    page.start_session()
    events = [
        ("A", "KeyA", "a"),  # Caps Lock
        ("и", "KeyB", "b"),  # Russian
        ("a", "KeyQ", "a"),  # French
        ("-", "Digit6", "6"),  # French
        ("ArrowLeft", "Numpad4", "4"),  # no Num Lock
        ("Insert", "Numpad0", "cannot tell"),
    ]
    for key, code, _ in events:
        page.dispatch_key(key=key, code=code)
    page.press_keys(Keys.LEFT * 3)
    assert page.find_element("#count").text == "4 of 8"
    page.press_keys(Keys.ENTER)
    assert page.find_element("#count").text == "7 of 8"
    page.dispatch_key(key="Ы", code="KeyS", ctrlKey=True)
    assert [row["class"] for row in page.confirm_download()] == [name for *_, name in events]


def test_labeling_page_zooms_and_marks_position_on_slide(page):
    page.open_points(count=1)
    page.start_session()
    scale_bars = "#close-view .scale, #wide-view .scale"
    assert page.get_texts(scale_bars) == ["20 µm", "100 µm"]
    page.press_keys(Keys.UP * 2)
    assert page.get_texts(scale_bars) == ["10 µm", "20 µm"]
    assert page.find_element("#close-view figcaption").text == "Full resolution"
    for _ in range(2):
        page.click_element("#zoom-out")
    assert page.get_texts(scale_bars) == ["100 µm", "100 µm"]
    assert not page.find_element("#zoom-out").is_enabled()
    slide, mark = page.find_element("#overview img").rect, page.find_element("#overview svg").rect
    assert slide["width"] / slide["height"] == pytest.approx(5, rel=0.03)
    position = [
        (mark[axis] + mark[size] / 2 - slide[axis]) / slide[size]
        for axis, size in (("x", "width"), ("y", "height"))
    ]
    assert position == pytest.approx([0.75, 0.25], abs=0.03)


def test_labeling_page_avoids_word_breaks_and_preserves_patch_aspect_ratio(page, tmp_path):
    image = save_image(tmp_path / "a.png", create_flat_image(120, 40, (255, 0, 0)))
    patches = [Location(patient="a", slide="a")]
    crops = extract_patch_crops(patches, [Entry("a", "a", image)])
    page.open_questions(patches, crops, ["Pseudoepitheliomatous", *"bcdefg", "background"])
    page.start_session()
    long_name, short_name = (page.find_element(f"#choices :nth-child({n}) > span") for n in (1, 2))
    assert long_name.size["height"] == short_name.size["height"]
    assert "background\nglass, or any other tissue" in page.get_texts("#choices span")
    pixels = np.asarray(Image.open(io.BytesIO(page.browser.get_screenshot_as_png())))
    rows, columns = np.nonzero((pixels[..., 0] > 240) & (pixels[..., 1] < 20))
    assert np.ptp(columns) / np.ptp(rows) == pytest.approx(3, rel=0.03)


def test_labeling_page_shows_message_if_scripts_are_blocked(page):
    path = page.open_points()
    assert "JavaScript" not in page.find_element("body").text
    preview = path.with_name("preview.html")
    preview.write_bytes(path.read_bytes().replace(b"; script-src 'unsafe-inline'", b""))
    page.browser.get(preview.as_uri())
    assert "needs JavaScript" in page.find_element("body").text
