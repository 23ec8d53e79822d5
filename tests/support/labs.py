"""Campaigns on small generated datasets, in which ground-truth masks simulate the annotators."""

import numpy as np
import pandas as pd
from files import PINK, PURPLE, save_image
from PIL import Image
from tiny_encoders import create_tiny_encoder

from pathal.benchmark.config.loading import merge_configs
from pathal.campaign.project import load_project, resolve_config
from pathal.campaign.state import Campaign
from pathal.campaign.suggest import SuggestRequest, suggest_batch
from pathal.cli.messages import format_suggest_result

CLASSES = ("background", "tumor", "stroma")
PATCH_COLORS = {"purple": PURPLE, "pink": PINK, "green": (90, 170, 90)}


class CampaignDriver:
    """Runs `suggest` on the dataset in `directory`, and supplies annotations and answers."""

    def __init__(self, directory, encoder_directory):
        self.directory = directory
        self.output_directory = directory / "out"
        self.state_path = directory / "campaign.json"
        weights_directory = encoder_directory / "tiny"
        if not weights_directory.exists():
            weights_directory.mkdir()
            create_tiny_encoder(weights_directory)
        self.settings = {
            "encoder": {
                "name": "vit_small_patch16_224",
                "options": {"depth": 4, "embed_dim": 24, "num_heads": 2},
                "weights": weights_directory / "vit_small_patch16_224.safetensors",
                "size": 64,
            },
            "runtime": {"precision": "fp32"},
            "training": {"steps": 20},
            "budget": {"candidates": 200},
        }
        self.output_text = ""

    def run_suggest(
        self,
        count=3,
        query="patient",
        exclude=(),
        release=(),
        another=False,
        random_share=0,
        **settings,
    ):
        """Return the rows of suggestions.csv, and store the command's message in `output_text`."""
        request = SuggestRequest(count, [*exclude], [*release], another, random_share)
        settings = merge_configs(self.settings, {"budget": {"query": query}}, settings)
        result = suggest_batch(
            self.directory, request, settings, self.output_directory, self.state_path
        )
        self.output_text = format_suggest_result(result)
        path = self.output_directory / "suggestions.csv"
        return pd.read_csv(path, dtype={"patient": str, "slide": str})

    def suggest_patients(self, *args, **kwargs):
        return self.run_suggest(*args, **kwargs).patient.tolist()

    @property
    def batches(self):
        return Campaign.from_file(self.state_path).batches

    def annotate_patients(self, patients):
        for patient in patients:
            for mask in self.directory.glob(f"later/{patient}-*"):
                mask.rename(self.directory / "masks" / mask.name)

    def get_true_class(self, slide, x, y):
        return CLASSES[Image.open(self.directory / f"later/{slide}.png").getpixel((x, y))]

    def answer_points(self, suggestions):
        points = zip(suggestions.slide, suggestions.x, suggestions.y, strict=True)
        lines = [f"{slide},{x},{y},{self.get_true_class(slide, x, y)}" for slide, x, y in points]
        self.write_answers(f"batch-{len(self.batches)}.csv", "slide,x,y,class", *lines)

    def write_answers(self, name, *lines):
        (self.directory / "answers").mkdir(exist_ok=True)
        (self.directory / "answers" / name).write_text("\n".join(lines), encoding="utf-8")


def load_campaign(lab, **settings):
    """Load the project of `lab` as `train` does, without training."""
    campaign = Campaign.from_file(lab.state_path)
    config = resolve_config(lab.directory, merge_configs(campaign.settings, lab.settings, settings))
    project = load_project(lab.directory, config, campaign, lab.state_path)
    campaign.write_file(lab.state_path)
    return project


def create_patch_directory(directory, count_per_color=20):
    """Write noisy single-colour patches, into one subdirectory per colour name."""
    rng = np.random.default_rng(100)
    for name, color in PATCH_COLORS.items():
        for index in range(count_per_color):
            pixels = (np.array(color) + rng.normal(0, 6, (32, 32, 3))).clip(0, 255)
            save_image(directory / name / f"{name}-{index}.png", pixels.astype(np.uint8))
    return directory
