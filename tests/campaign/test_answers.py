"""Tests of the parsing of answers files and of the majority vote."""

import os

import numpy as np
import pandas as pd
import pytest
from files import (
    DATASET_TOML,
    PINK,
    PURPLE,
    build_test_store,
    create_feature,
    create_flat_image,
    create_square_ring,
    save_image,
    write_geojson,
    write_leica_slide,
)
from labs import create_patch_directory, load_campaign
from models import create_predictor
from sklearn.metrics import cohen_kappa_score
from workbooks import write_workbook

from pathal.benchmark.learners.labels import NO_LABEL
from pathal.campaign.answers import read_answers
from pathal.campaign.consensus import compute_agreement
from pathal.campaign.coordinates import CoordinateMapper
from pathal.campaign.label_context import LabelContexts
from pathal.campaign.state import Campaign
from pathal.campaign.train import build_evaluation_sets
from pathal.cli.campaign import train
from pathal.common.errors import DatasetError
from pathal.datasets.manifest.dataset import Folder
from pathal.inference.patches import predict_patches

HEADER = "slide,x,y,class,annotator\n"
PAGE_HEADER = "slide,x,y,class,annotator,answered_at,image_hash,choices,decision\n"


def read_campaign_answers(directory):
    """Return the answers in `directory`, and their class IDs by level-0 (x, y)."""
    store, catalog = build_test_store(directory), Folder(root=directory).catalog()
    contexts = LabelContexts(catalog, Campaign(format=3))
    mapper = CoordinateMapper(store.tiles, 64, contexts.is_current_image)
    answers = read_answers(directory / "answers", catalog, store.classes, mapper, contexts)
    points = [(p.x, p.y) for p in mapper.get_point_locations(list(answers.class_ids))]
    return dict(zip(points, answers.class_ids.values(), strict=True)), answers


@pytest.fixture
def read_files(tmp_path):
    """Return a function that writes and reads answers on slide 007: one tissue tile, then glass."""
    pixels = create_flat_image(192, 64, (245,) * 3)
    pixels[:, :64] = PURPLE
    save_image(tmp_path / "scan.png", pixels)
    dataset_toml = f'annotations = "."\n{DATASET_TOML}ignore = ["Fold"]\nskip = ["Cell"]'
    build_test_store(tmp_path, "slide,image\n007,scan.png", dataset_toml)
    directory = tmp_path / "answers"
    directory.mkdir()

    def write_and_read_files(files):
        for mtime, (name, text) in enumerate(files.items()):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8", newline="")
            os.utime(directory / name, (mtime, mtime))
        return read_campaign_answers(tmp_path)

    return write_and_read_files


def format_page_row(tmp_path, x, class_name, annotator, time, decision=""):
    image_hashes = LabelContexts(Folder(root=tmp_path).catalog(), Campaign(format=3)).image_hashes
    context = f"{image_hashes['007']},tumor|stroma|background"
    return (
        f"007,{x},1,{class_name},{annotator},2027-01-05T10:00:{time:06.3f}Z,{context},{decision}\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        "slide,x,y,class\n007,3,5,tumor\n007,9,1,cannot tell\n007,4,4,\n",
        "\ufeffMy answers\r\n\r\nSlide;X;Y;Class\r\n7;3,0;5,0; TUMOR \r\n;;;\r\n7;9;1;Can’t tell\r\n",
        "Label\tImage\ty\tx\nTumor\tscan.png\t5.7\t3.2\nFold\tscan\t1\t9",
    ],
)
def test_read_answers_accepts_common_csv_dialects(read_files, text):
    assert read_files({"a.csv": text})[0] == {(3, 5): 1, (9, 1): NO_LABEL}


@pytest.mark.parametrize("seed", range(100, 103))
def test_read_answers_is_invariant_to_file_order_names_copies_and_times(read_files, tmp_path, seed):
    rng, classes = np.random.default_rng(seed), ["background", "tumor", "stroma", "cannot tell"]
    rows, last_votes, saved_files = {name: {} for name in "ABC"}, np.full((6, 3), 3), []
    for step in range(30):  # each step answers or corrects one question, and saves the page
        x, annotator, class_id = rng.integers(6), rng.integers(3), rng.integers(4)
        name, last_votes[x, annotator] = "ABC"[annotator], class_id
        rows[name][x] = format_page_row(tmp_path, x, classes[class_id], name, step + 0.25)
        saved_files.append(PAGE_HEADER + "".join(rows[name].values()))
    expected = {}
    for x in {x for answered in rows.values() for x in answered}:
        counts = np.bincount(last_votes[x], minlength=4)[:3]
        expected[x, 1] = counts.argmax() if np.sum(counts == counts.max()) == 1 else NO_LABEL
    for _ in range(4):
        for path in (tmp_path / "answers").iterdir():
            path.unlink()
        texts = rng.permutation([*saved_files, *rng.choice(saved_files, 10)])
        names = [f"answers{rng.choice(['', ' copy'])} ({n}).csv" for n in rng.permutation(40)]
        assert read_files(dict(zip(names, texts, strict=True)))[0] == expected


@pytest.mark.parametrize("annotator", ["AB", ""])
def test_read_answers_raises_on_conflict_without_times(read_files, tmp_path, annotator):
    first = f"{HEADER}007,1,1,stroma,{annotator}\n007,1,1,tumor,{annotator}\n"
    assert read_files({"a (1).csv": first, "b.csv": first, "~$b.csv": "lock"})[0] == {(1, 1): 1}
    rows = [HEADER.strip().split(","), [7, 1, 1, "stroma", annotator]]
    write_workbook(tmp_path / "answers/b.xlsx", rows)
    with pytest.raises(DatasetError, match=r"\(1\)\.csv, line 3 and .*b\.xlsx, line 2.*Delete"):
        read_files({})
    for path in (tmp_path / "answers").glob("*.csv"):
        path.unlink()
    assert read_files({})[0] == {(1, 1): 2}


def test_read_answers_skips_unrelated_text_file_with_warning(read_files):
    labels, answers = read_files({"a.csv": f"{HEADER}007,1,1,tumor", "notes.txt": '"Ask AB'})
    assert labels == {(1, 1): 1} and "notes.txt" in answers.warnings[0]


def test_read_answers_counts_equivalent_names_as_one_annotator(read_files, tmp_path):
    rows = [format_page_row(tmp_path, 1, "tumor", name, 1.5) for name in ("Anan", "Anna")]
    _, answers = read_files(
        {"a.csv": PAGE_HEADER + "".join(rows), "b.csv": f"{HEADER}007,1,1,tumor,an-na."}
    )
    assert answers.agreement is None and answers.answer_counts == {"Anan": 1}


def test_read_answers_excludes_unreviewed_predictions(read_files):
    rows = ["1,1,tumor,.9,tumor,", "2,2,stroma,.9,tumor,", "3,3,tumor,.9,tumor,AB"]
    header = "slide,x,y,class,probability,predicted_class,annotator\n"
    labels, answers = read_files(
        {
            "classes.csv": header + "".join(f"007,{row}\n" for row in rows),
            "old.csv": "slide,x,y,class,probability\n007,4,4,tumor,0.5",
        }
    )
    assert labels == {(2, 2): 2, (3, 3): 1} and len(answers.warnings) == 2


def test_read_answers_reads_only_points_of_geojson(read_files, tmp_path):
    write_geojson(
        tmp_path / "answers/007.geojson",
        create_feature("Tumor", create_square_ring(0, 0, 60)),
        create_feature("Stroma", [3.5, 4.25], [9, 9], kind="MultiPoint"),
        create_feature("Cell", 7, 7, kind="Point"),
    )
    assert read_files({})[0] == {(3, 4): 2, (9, 9): 2}
    assert not build_test_store(tmp_path).tiles.annotated.any()


def test_read_answers_requires_origin_on_slide_with_offset(tmp_path):
    write_leica_slide(tmp_path / "a.scn", create_flat_image(256, 192, PINK), (64, 128), (900, 900))
    write_geojson(tmp_path / "a.geojson", create_feature("Tumor", 5, 6, kind="Point"))
    build_test_store(tmp_path, "image,annotation\na.scn,a.geojson")
    (path := tmp_path / "answers/a.csv").parent.mkdir()
    path.write_text("slide,x,y,class\na,70,150,stroma")
    with pytest.raises(DatasetError, match=r"starts at \(64, 128\).*`origin`"):
        read_campaign_answers(tmp_path)
    path.write_text("slide,x,y,class,origin\na,70,150,stroma,QuPath\na,70,150,tumor,image")
    assert read_campaign_answers(tmp_path)[0] == {(134, 278): 2, (70, 150): 1, (69, 134): 1}


def test_campaign_excludes_labels_of_rescan_unless_declared_same_scan(lab):
    points = lab.run_suggest(12, "point")
    lab.answer_points(points)
    slide, patient = points.slide[0], points.patient[0]
    lab.annotate_patients([patient])
    before = load_campaign(lab).training_annotation
    path = lab.directory / f"images/{slide}.png"
    path.write_bytes(path.read_bytes() + b"\0")
    project = load_campaign(lab)
    after = project.training_annotation
    assert slide not in set(project.store.tiles.slide.iloc[after.tiles])
    assert len(after.points) == (points.slide != slide).sum() and len(after.mask_tiles)
    assert sum("--same-scan" in warning for warning in project.warnings) == 2
    train(lab.directory, lab.directory / "model.safetensors", same_scan=[slide])
    assert len(load_campaign(lab).training_annotation) == len(before)


def test_campaign_converts_non_target_answers_to_ties_after_class_is_added(tmp_path, create_lab):
    lab = create_lab(create_patch_directory(tmp_path, 5))
    patches = lab.run_suggest(15, openset={"targets": "purple,pink"}).slide
    lines = [f"{patch},{patch.split('/')[0].replace('green', 'none')}" for patch in patches]
    lab.write_answers("a.csv", "slide,class", *lines)
    settings = {"openset": {"targets": "purple,pink,green"}}
    project = load_campaign(lab, **settings)
    assert len(project.training_annotation) == 10 and len(project.ties) == 5
    assert not build_evaluation_sets(project, lab.batches)[0].annotations
    rows = [
        f"{slide},green,yes,{project.image_hashes[slide]},{'|'.join(project.answer_choices)}"
        for slide in (tie.location.slide for tie in project.ties)
    ]
    lab.write_answers("b.csv", "slide,class,decision,image_hash,choices", *rows)
    project = load_campaign(lab, **settings)
    assert (
        np.sum(project.training_annotation.point_classes == project.answer_choices.index("green"))
        == 5
    )
    assert len(build_evaluation_sets(project, lab.batches)[0].annotations) == 15


def test_campaign_applies_reviewed_prediction_only_to_its_patch(tmp_path, create_lab):
    lab = create_lab(create_patch_directory(tmp_path / "patches", 2))
    patch_path, other = sorted(lab.directory.glob("purple/*"))
    foreign = tmp_path / "foreign" / other.relative_to(lab.directory)  # another image, same name
    save_image(foreign, create_flat_image(64, 64, PINK))
    for index, (path, directory) in enumerate([(patch_path, "patches"), (foreign, "foreign")]):
        predict_patches(create_predictor("openset"), [tmp_path / directory], tmp_path / str(index))
        table = pd.read_csv(tmp_path / f"{index}/classes.csv").query(f"path == {str(path)!r}")
        lab.write_answers(f"{index}.csv", table.assign(**{"class": "pink"}).to_csv(index=False))
    project = load_campaign(lab, openset={"targets": "purple,pink"})
    slides = project.store.tiles.slide.iloc[project.training_annotation.tiles]
    assert slides.tolist() == [f"purple/{patch_path.name}"]
    assert any("another image" in text and other.name in text for text in project.warnings)


def test_read_answers_ignores_hidden_backup_files(read_files):
    files = {
        ".ipynb_checkpoints/answers-checkpoint.csv": f"{HEADER}007,1,1,tumor\n007,2,2,tumor\n",
        "monday/answers.csv": f"{HEADER}007,1,1,stroma\n",
    }
    assert read_files(files)[0] == {(1, 1): 2}


def test_read_answers_applies_majority_vote_and_lists_unresolved_ties(read_files):
    labels, answers = read_files(
        {
            "a.csv": f"{HEADER}007,1,1,tumor,A\n007,2,2,tumor,A\n007,3,3,tumor,A\n",
            "b.csv": f"{HEADER}007,1,1,tumor,B\n007,2,2,stroma,B\n007,3,3,cannot tell,B\n",
            "c.csv": f"{HEADER}007,1,1,stroma,C\n007,150,9,background,C\n",
        }
    )
    assert labels == {(1, 1): 1, (2, 2): NO_LABEL, (3, 3): 1}
    assert answers.agreement.fraction == pytest.approx(1 / 6)  # the mean of 1/3 and 0/1
    assert "outside all tissue tiles: 1, the first in" in answers.warnings[0]
    [tie] = answers.ties
    assert (tie.location.x, tie.votes) == (2, {"A": "tumor", "B": "stroma"})
    labels, answers = read_files(
        {"d.csv": "slide,x,y,class,annotator,decision\n7,2,2,stroma,A,yes"}
    )
    assert labels[2, 2] == 2 and not answers.ties
    assert answers.agreement.fraction == pytest.approx(1 / 6)


def test_compute_agreement_matches_cohen_kappa_for_equal_marginals():
    first = np.random.default_rng(100).integers(3, size=60)
    second = np.concatenate([first[:30], np.roll(first[30:], 1)])
    votes = dict(enumerate(zip(first, second, strict=True)))
    assert compute_agreement(votes).kappa == pytest.approx(cohen_kappa_score(first, second))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("008,1,1,tumor", "no slide '008'"),
        (
            "007,1,1,tumour",
            "unknown class 'tumour'; expected one of background, tumor, stroma, cannot",
        ),
        ("007,192,1,tumor", r"\(192, 1\) is outside slide 007"),
        ("007,-0.5,1,tumor", "is outside"),
        ("007,1e300,1,tumor", "is outside"),
        ("007,left,1,tumor", "x is 'left'"),
        ('007,1,"1,024",tumor', "thousands"),
    ],
)
def test_read_answers_reports_invalid_row_with_line_number(read_files, line, message):
    with pytest.raises(DatasetError, match=rf"a\.csv, line 3: .*{message}"):
        read_files({"a.csv": f"{HEADER}007,1,1,tumor\n{line}\n"})
