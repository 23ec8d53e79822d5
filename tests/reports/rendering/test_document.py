import re
import shutil
import subprocess
import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from browsers import start_chromium
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from synthetic_results import build_report, create_rows, write_click_study, write_study

from pathal.reports.build import write_report
from pathal.reports.compare import write_comparison
from pathal.reports.options import ReportOptions
from pathal.reports.rendering.document import Document, Section, write_report_files
from pathal.reports.rendering.table import Row, Table

SPECIAL_NAMES = [
    "CD8+ (stromal)",
    "a_b & 50%",
    r"\input{x} $#^~",
    "[x] <script>",
    "=1+1",
    "NA",
    "Tumör α 癌",
]


@pytest.fixture
def phone_browser(tmp_path):
    """Start Chromium with a viewport of 390 by 800 pixels, and downloads in `tmp_path`."""
    with start_chromium(tmp_path) as browser:
        metrics = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        yield browser


@pytest.fixture(scope="module")
def report_directories(tmp_path_factory):
    """Write a single-study and a multi-study report whose names contain special characters."""
    root, curve = tmp_path_factory.mktemp("special_names"), np.array([0.6, 0.7, 0.8])
    row_lists = [
        create_rows(strategy, curve - seed * len(strategy) / 900, seed, cohort, class_name)
        for strategy in ("random", "_my $a$", "[b]", "_my $a$-tuned")
        for seed in range(3)
        for cohort in ("test", "St. Mary's & #2")
        for class_name in ("all", *SPECIAL_NAMES)
    ]
    write_report(study := write_study(root / "study", *row_lists))
    click_studies = [
        write_click_study(root / query, query, [10, 20], {"random": [0.5, 0.78]}, 3, 1)
        for query in ("point", "patient")
    ]
    options = ReportOptions(names={"random": SPECIAL_NAMES[3]})
    write_comparison([study, *click_studies], root / "compared", options, labels=SPECIAL_NAMES[:3])
    return study / "report", root / "compared"


def assert_latex_compiles(directory, file_name="report.tex"):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", file_name]
    process = subprocess.run(command, cwd=directory, capture_output=True)
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0 and "Missing character" not in log, log[-1500:]
    return log


def list_font_sizes(pdf_path):
    """Return the font sizes and the form scale factors used in the PDF file at `pdf_path`."""
    sizes, scales = set(), set()
    for stream in re.findall(rb"(?s)stream\r?\n(.*?)endstream", pdf_path.read_bytes()):
        with suppress(zlib.error):
            content = zlib.decompress(stream)
            sizes.update(map(float, re.findall(rb"/F\w+ ([\d.]+) Tf", content)))
            scales.update(map(float, re.findall(rb"([\d.]+) 0 0 \1 0 0 cm", content)))
    return sizes, scales


@pytest.mark.parametrize(("width", "millimetres"), [("lncs", 122), ("ieee", 88.5)])
def test_tables_fit_column_with_8_point_text(paper_study, tmp_path, width, millimetres):
    document = build_report(paper_study, width=width, names={"shal": "A long name of the METHOD"})
    tables = [item for item in document.items if isinstance(item, Table)]
    write_report_files(replace(document, sections=[Section("", tables)]).render_files(), tmp_path)
    inputs = [rf"\input{{tables/{table.name}}}\clearpage" for table in tables]
    inputs.append(r"\input{tables/per_class-tabular}")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs,graphicx}"
        rf"\textwidth={millimetres}mm\textheight=193mm\sloppy"
        rf"\begin{{document}}{' '.join(inputs)}\end{{document}}"
    )
    log = assert_latex_compiles(tmp_path, "paper.tex")
    assert not re.findall("Overfull.*|Float too large.*", log)
    sizes, scales = list_font_sizes(tmp_path / "paper.pdf")
    assert min(sizes) == pytest.approx(8 * 72 / 72.27, abs=0.001) and scales <= {1}
    assert r"\begin{table}" not in (tmp_path / "tables/per_class-tabular.tex").read_text()


def test_figures_have_column_width_and_8_point_text(report_directories):
    paths = [path for report in report_directories for path in report.glob("figures/*.pdf")]
    assert len(paths) > 5
    for path in paths:
        width = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", path.read_bytes())[1])
        assert width == pytest.approx(122 / 25.4 * 72)
        assert list_font_sizes(path)[0] == {8}


def test_captions_have_at_most_two_sentences_and_caveats_appear_once(report_directories):
    for directory in report_directories:
        captions = re.findall(
            r'class="note" id="[^"]+">(.*)<', (directory / "index.html").read_text()
        )
        assert len(captions) > 10
        assert max(caption.replace("St. ", "").count(". ") for caption in captions) == 1
    html = (report_directories[1] / "index.html").read_text()
    assert html.count("no measure of time") == html.count("gives only a bound") == 1


def test_html_report_is_self_contained_and_fits_mobile_viewport(
    report_directories, tmp_path, phone_browser
):
    directory, browser = report_directories[0], phone_browser

    def evaluate_script(expression):
        return browser.execute_script(f"return {expression}")

    browser.get((directory / "index.html").copy_into(tmp_path).as_uri())
    headings = [element.text for element in browser.find_elements(By.CSS_SELECTOR, "main h2")]
    assert headings[:3] == ["Annotation efficiency", "Ablation", "Generalization gap"]
    assert evaluate_script(
        "[...document.querySelectorAll('nav a')].every(a => document.querySelector(a.hash))"
    )
    evaluate_script("location.hash = 'per_class'")
    table, figure = (
        browser.find_element(By.CSS_SELECTOR, f"details:has(#{name})")
        for name in ("per_class", "figure-curves")
    )
    for item, text, path in (
        (table, "CSV", directory / "tables/per_class.csv"),
        (table, "LaTeX", directory / "tables/per_class.tex"),
        (figure, "PDF", directory / "figures/curves.pdf"),
    ):
        item.find_element(By.LINK_TEXT, text).click()
        WebDriverWait(browser, 30, 0.02, [FileNotFoundError]).until(
            lambda _, path=path: (tmp_path / path.name).read_bytes() == path.read_bytes()
        )
    scroller = table.find_element(By.CLASS_NAME, "scroll")
    browser.execute_script("arguments[0].scrollBy(999, 0)", scroller)
    assert scroller.get_property("scrollLeft") > 0
    assert table.find_element(By.CSS_SELECTOR, "tbody th").rect["x"] == 16
    image = figure.find_element(By.TAG_NAME, "img")
    image.click()
    assert image.rect["width"] > 2 * 390
    assert evaluate_script("document.documentElement.scrollWidth") == 390


def test_html_and_csv_escape_special_characters(report_directories):
    for directory in report_directories:
        html = (directory / "index.html").read_text()
        assert "<script>" not in html and "a_b &amp; 50%" in html
        assert not re.search(r'(src|href)="(?!data:|#)', html)
    columns = pd.read_csv(report_directories[0] / "tables/per_class.csv").columns
    assert {"'=1+1", "NA", "a_b & 50%"} <= set(columns)


def test_latex_compiles_with_special_characters(report_directories):
    assert r"a\_b \& 50\%" in (report_directories[0] / "tables/per_class.tex").read_text()
    for directory in report_directories:
        assert_latex_compiles(directory)


def test_latex_compiles_beyond_float_queue_limit(tmp_path):
    rows = [Row(("a",), [])] * 42
    tables = [Table("long", "Long", "", [], rows * 70)]
    tables += [Table(f"short{number}", "Short", "", [], rows) for number in range(70)]
    write_report_files(
        Document("Title", "", [], [Section("", tables)], [], {}, 122).render_files(), tmp_path
    )
    assert_latex_compiles(tmp_path)
