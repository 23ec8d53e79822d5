"""The generated data and the configs that the checks and timings of `make gpu-check` share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from pathal.benchmark.config.loading import merge_configs
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.config import Runtime
from pathal.benchmark.learners.contract import TrainingSet, build_model
from pathal.benchmark.learners.device import configure_runtime
from pathal.benchmark.settings import resolve
from pathal.datasets.adapters.synthetic import StainProfile, generate_smooth_noise, render_tissue

ENCODER_NAME = "vit_small_patch16_224"
CLASS_COUNT = 11  # as in the SHAL paper. The images contain four of them.
_SLIDE_COUNT = 12


@dataclass(frozen=True)
class Setup:
    """The directory of the generated data, and the runtime under test."""

    directory: Path
    runtime: Runtime

    @property
    def is_tiny(self):
        return self.runtime.device == "cpu"

    @property
    def tile_size(self):
        return 32 if self.is_tiny else 512

    @property
    def encoder(self):
        options = {"depth": 4, "embed_dim": 24, "num_heads": 2} if self.is_tiny else {}
        weights_path, size = self.directory / "encoder.safetensors", 32 if self.is_tiny else 224
        return {"name": ENCODER_NAME, "options": options, "weights": weights_path, "size": size}

    def write_inputs(self):
        """Write annotated images of 2 x 2 tiles, and an encoder with random weights."""
        rng, size = np.random.default_rng(100), 2 * self.tile_size
        dataset_directory = self.directory / "data"
        (dataset_directory / "masks").mkdir(parents=True)
        for index in range(_SLIDE_COUNT):
            noise = [generate_smooth_noise(rng, (size, size), size / 4, size / 4) for _ in range(4)]
            mask = np.argmax(noise, 0).astype(np.uint8) + 1
            image = render_tissue(mask, StainProfile(), rng)
            Image.fromarray(image).save(dataset_directory / f"{index}.jpg", quality=90)
            Image.fromarray(mask).save(dataset_directory / f"masks/{index}.png")
        rows = [f"{index}.jpg,masks/{index}.png" for index in range(_SLIDE_COUNT)]
        (dataset_directory / "manifest.csv").write_text("\n".join(["image,annotation", *rows]))
        classes = [f"class{value} = [{value}]" for value in range(1, CLASS_COUNT)]
        lines = [f"tile_size = {self.tile_size}", "min_tissue = 0", "[classes]", *classes]
        (dataset_directory / "dataset.toml").write_text("\n".join(lines))
        torch.manual_seed(100)
        encoder = timm.create_model(ENCODER_NAME, num_classes=0, **self.encoder["options"])
        save_file(encoder.state_dict(), self.encoder["weights"])

    def create_settings(self, learner, **overrides):
        """Return the settings of `learner` with random initial weights, on its task's data."""
        settings = {
            "learner": learner,
            "dataset": "folder",
            "data": self.directory / "data",
            "strategies": "random",
            "first_seed": 100,
            "encoder": self.encoder,
            "runtime": self.runtime.model_dump(),
            "tracking": {"enabled": False},
        }
        if learner == "resnet18":
            options = {"per_class": 8 if self.is_tiny else 80}
            settings |= {"dataset": "synthetic-patches", "data": None, "options": options}
        if learner in ("unetpp", "resnet18"):
            backbone = {"encoder": "test_resnet"} if self.is_tiny else {}
            settings["training"] = {"pretrained": False} | backbone
        return merge_configs(settings, overrides)

    def create_training(self, learner, **overrides):
        """Return a context, its seeded and untrained model, and the `TrainingSet` of its pool."""
        context = ExperimentContext(resolve(**self.create_settings(learner, **overrides)))
        configure_runtime(context.config.runtime)
        labels = context.data.oracle.get_training_labels(context.inputs.pool)
        torch.manual_seed(100)
        model = build_model(context.learner, context.inputs, labels.class_count).train()
        rng = np.random.default_rng(100)
        return context, model, TrainingSet(labels.drop_unlabelled_tiles(), rng, None)
