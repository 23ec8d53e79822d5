"""Lists where a study's settings deviate from those of the SHAL and OpenAL papers."""

from collections.abc import Iterator

from pathal.reports.comparison import StrategyComparison
from pathal.reports.results import StudyResults


def list_protocol_deviations(comparison: StrategyComparison) -> dict[str, list[str]]:
    """List the deviations from each paper whose method or preset is used, keyed by heading."""
    results = comparison.results
    methods = {name.split("-")[0] for name in (*comparison.strategies, results.facts["preset"])}
    papers = {
        "shal": ("SHAL", _list_shal_deviations),
        "openal": ("OpenAL", _list_openal_deviations),
    }
    fallback = ["There is no study.json, so the settings are unknown."]
    return {
        f"Departures from {paper}": list(list_deviations(results)) if results.config else fallback
        for method, (paper, list_deviations) in papers.items()
        if method in methods
    }


def _list_shal_deviations(results: StudyResults) -> Iterator[str]:
    config, facts = results.config, results.facts
    network = "U-Net++ with EfficientNet-B2"
    yield from _list_common_deviations(results, "SHAL", "tcga-crc", "unetpp", network)
    if facts["learner"] == "unetpp":
        architecture, encoder = config.get("training.architecture"), config.get("training.encoder")
        if architecture != "unetplusplus" or not str(encoder).startswith("efficientnet_b2"):
            yield f"The network is {architecture} on {encoder}."
        if size := config.get("training.size"):
            yield f"Tiles are resized to {size} pixels for the network."
    if results.budget_unit != "patient" or list(results.budgets) != list(range(10, 111, 20)):
        yield "The budget is not SHAL's 10 + 5 × 20 patients."
    tiling = facts.get("tiling")
    if tiling and (tiling["tile_size"], tiling["mpp"]) != (512, 1.0):
        resolution = f" at {tiling['mpp']} µm a pixel" if tiling["mpp"] else ""
        yield f"Tiles are {tiling['tile_size']} pixels wide{resolution}; SHAL's are 512 at 1.0 µm."
    if not config.get("training.warm_start"):
        yield "Every round trains from scratch; SHAL starts from the last round's model."
    if not config.get("segmentation.true_mask_filter"):
        yield (
            "Pool tiles are chosen by an image-only tissue mask; SHAL filters them by their true "
            "masks, which leaks labels."
        )
    if results.saved_options.cohort != "validation":
        yield "The efficiency and ablation tables do not use the validation split; SHAL's do."
    if facts.get("unannotated") == "ignore":
        yield "Unannotated tissue is ignored; SHAL trains it as background."
    yield (
        "SHAL leaves α, the target classes, dropout and the optimiser open. Here there are "
        f"{config.get('passes')} dropout passes at rate "
        f"{config.get('training.dropout', 'unknown')}; the rest is in study.json."
    )


def _list_openal_deviations(results: StudyResults) -> Iterator[str]:
    config, is_resnet = results.config, results.facts["learner"] == "resnet18"
    network = "ResNet-18 on pixels"
    yield from _list_common_deviations(results, "OpenAL", "nct-crc", "resnet18", network)
    if is_resnet and config.get("training.epochs") != 100:
        yield "The classifier does not train for OpenAL's 100 epochs."
    if is_resnet and config.get("training.pretrained"):
        yield "The classifier starts from ImageNet weights each round, not from scratch."
    if not config.get("encoder.weights"):
        yield (
            f"Features come from the pretrained {config.get('encoder.name')}; OpenAL trains DINO "
            "on the pool."
        )
    if [config.get(f"budget.{key}") for key in ("initial", "step", "rounds")] != ["1%", ["5%"], 8]:
        yield "The budget is not OpenAL's 1% + 7 × 5% of the pool."
    yield "OpenAL leaves its covariance estimate open; the default here is Ledoit-Wolf shrinkage."
    yield "Accuracy is the final model's, never the best epoch's on test."


def _list_common_deviations(
    results: StudyResults, paper: str, dataset: str, learner: str, network: str
) -> Iterator[str]:
    facts = results.facts
    if facts["dataset"] != dataset:
        yield f"The data are {results.dataset_name}, not {paper}'s {dataset}."
    if facts["learner"] == "probe":
        encoder = results.config.get("encoder.name")
        yield f"The learner is a probe on frozen {encoder} features, not {network}."
    elif facts["learner"] != learner:
        yield f"The learner is {facts['learner']}, not {network}."
