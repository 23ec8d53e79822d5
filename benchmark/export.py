"""Exports a study as a directory that another machine can run, verify and report."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from pathal.benchmark.config import registry
from pathal.benchmark.config.loading import RawConfig, merge_configs, resolve_paths
from pathal.benchmark.config.schema import Config, validate_config
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.data import create_split
from pathal.benchmark.study.directory import Study, format_metadata
from pathal.benchmark.study.provenance import format_data_table
from pathal.benchmark.study.user_code import find_imported_modules, hash_source_file
from pathal.common.atomic_io import OutputDirectory
from pathal.common.credentials import is_secret_setting
from pathal.common.csv_io import format_csv
from pathal.common.errors import StudyError
from pathal.common.study_format import DATA_FILE, FULLY_SUPERVISED, METADATA_FILE, StudyMetadata

_CODE_DIRECTORY = "code"
_REPLAYED_DIRECTORY = "replayed"
_MACHINE_KEYS = ("workers", "slurm")
_NAMED_TABLES = ("strategy", "external")  # their keys are the user's names, not settings
_DIRECTORY_PREFIX = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+""")
# A local path inside a longer text, as in `sqlite:////home/me/x.db` or `--log /home/me/x`.
_EMBEDDED_PATH = re.compile(r"(?:[\s=,]|\w:(?://+)?)/[^\s/]+/")
_README = """\
# A pathal study of {dataset}

This directory holds a study's settings (`study.toml`), the members of its splits (`splits.csv`)
and its raw results (`results.csv`, `patient_results.csv`, `selections.csv` and `runs/`).

It began with pathal {version} (git commit {commit}) on Python {python}.
`requirements.lock` has the version of every package. With that pathal's source or wheel as PATHAL,
run these commands in this directory:

```sh
python{python_series} -m venv .venv && . .venv/bin/activate
pip install -c requirements.lock 'PATHAL[rivals,transformers]'
pathal report .  # tables and figures from the stored results
pathal verify .{options}  # repeats every run and compares
pathal run study.toml --out rerun{options}  # runs the study again
```
{notes}"""


@dataclass(frozen=True)
class ExportResult:
    """The user's files that were copied, and the config keys that were omitted as private."""

    code_files: list[str]
    withheld_keys: list[str]


def export_study(directory: Path, output_directory: Path, overrides: RawConfig) -> ExportResult:
    """Write a study's config, code, splits, versions and raw results to `output_directory`.

    The output is itself a study. It holds no image, no secret setting and no absolute path.

    Args:
        directory: The study directory.
        output_directory: Receives the files. An earlier, unmodified export in it is replaced.
        overrides: Settings that replace the stored ones, such as the location of the data.

    Raises:
        PathalError: If the study's data or code has changed, or an output conflicts with a file.
    """
    study = Study(directory)
    metadata = study.read_metadata()
    if metadata.tuning:
        raise StudyError(f"{directory} holds tuning trials; export the study of its tuned.toml")
    if metadata.format < 3:
        raise StudyError(f"{directory} has format {metadata.format}; run it again to export it")
    if not study.list_runs():
        raise StudyError(f"{directory}: no run to export")
    metadata.config = merge_configs(metadata.config, resolve_paths(overrides, Path.cwd()))
    _check_code_unchanged(metadata)
    context = ExperimentContext(validate_config(Config, metadata.config))
    data_table, data_path = format_data_table(context), directory / DATA_FILE
    with StudyError.wrap_file_errors(data_path):
        if data_path.read_text(encoding="utf-8").splitlines() != data_table.splitlines():
            raise StudyError(f"the data changed since the study ran, or {data_path} was edited")

    relocator = _Relocator({name: Path(x["path"]) for name, x in metadata.user_modules.items()})
    portable = relocator.relocate_metadata(metadata)
    seeds = sorted({seed for seeds in metadata.planned.values() for seed in seeds})
    files = _collect_study_files(study, portable) | {
        DATA_FILE: data_table,
        "study.toml": _format_config(portable, seeds),
        "splits.csv": _format_splits(context, seeds),
        "requirements.lock": "".join(
            f"{name}=={version.partition('+')[0]}\n"  # PyPI has no local versions, such as +cpu
            for name, version in metadata.packages.items()
            if name != "pathal"
        ),
        "README.md": _format_readme(portable, relocator),
    }
    if context.config.replay:
        replayed = Study(context.config.replay)
        # A replay reads that study's selections only, so it needs none of its config or code.
        keys = {"format", "id", "planned", "facts", "strategies"}
        original = StudyMetadata(**replayed.read_metadata().model_dump(include=keys))
        replayed_files = _collect_study_files(replayed, relocator.relocate_metadata(original))
        files |= {f"{_REPLAYED_DIRECTORY}/{name}": data for name, data in replayed_files.items()}
    files |= {name: path.read_bytes() for name, path in relocator.code_files.items()}
    OutputDirectory(output_directory).replace_all_files(files)
    return ExportResult(sorted(relocator.code_files), relocator.withheld_keys)


@dataclass
class _Relocator:
    """Replaces absolute paths by paths inside the export, and removes secrets.

    Attributes:
        module_paths: The file of each of the user's modules that the study recorded.
        code_files: The source of each code file, by its path in the export.
        input_paths: The path in the export of each input that the recipient must provide.
        withheld_keys: The dotted keys of the removed settings.
    """

    module_paths: dict[str, Path]
    code_files: dict[str, Path] = field(default_factory=dict)
    input_paths: dict[str, str] = field(default_factory=dict)
    withheld_keys: list[str] = field(default_factory=list)

    def relocate_metadata(self, metadata: StudyMetadata) -> StudyMetadata:
        config = {key: x for key, x in metadata.config.items() if key not in _MACHINE_KEYS}
        if config.get("replay"):
            config["replay"] = _REPLAYED_DIRECTORY
        portable = metadata.model_copy(deep=True)
        portable.config = self._relocate_value(config, "")
        for name, strategy in portable.strategies.items():
            strategy["parameters"] = self._relocate_value(
                strategy["parameters"], f"strategy.{name}"
            )
        portable.facts["notes"] = [self._strip_directories(x) for x in metadata.facts["notes"]]
        file_names = {path: name for name, path in self.code_files.items()}
        portable.user_modules = {
            name: {**record, "path": file_names[path]}
            for name, record in metadata.user_modules.items()
            if (path := Path(record["path"])) in file_names
        }
        return portable

    def _relocate_value(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            table = {}
            for name, item in value.items():
                item_key = f"{key}.{name}" if key else name
                if key in _NAMED_TABLES or not _is_private_setting(name, item):
                    table[name] = self._relocate_value(item, item_key)
                elif item_key not in self.withheld_keys:
                    self.withheld_keys.append(item_key)
            return table
        if isinstance(value, list):
            return [self._relocate_value(x, f"{key}.{index}") for index, x in enumerate(value)]
        if not isinstance(value, str) or key.endswith("pattern"):  # a regex can start with "/"
            return value
        if registry.is_file_reference(value):
            return (
                f"{self._add_code(registry.get_file_path(value))}:{registry.get_short_name(value)}"
            )
        if (path := Path(value)).is_absolute():
            # A file keeps its name, because the suffix selects its reader.
            name = f"inputs/{key}/{path.name}" if path.is_file() else f"inputs/{key}"
            return self.input_paths.setdefault(value, name)
        return value

    def _add_code(self, path: Path) -> str:
        """Add `path` and its imported user modules to `code_files`, and return its export path."""
        for module_name, module_path in find_imported_modules(path, self.module_paths).items():
            parts = module_name.split(".")[: None if module_path.stem == "__init__" else -1]
            name = str(PurePosixPath(_CODE_DIRECTORY, *parts, module_path.name))
            if self.code_files.setdefault(name, module_path) != module_path:
                raise StudyError(f"{module_path} and {self.code_files[name]} have one module name")
        name = f"{_CODE_DIRECTORY}/{path.name}"
        while self.code_files.setdefault(name, path) != path:
            name = f"{name.removesuffix('.py')}_.py"
        return name

    def _strip_directories(self, text: str) -> str:
        for path in sorted(self.input_paths, key=len, reverse=True):
            text = text.replace(path, self.input_paths[path])
        return _DIRECTORY_PREFIX.sub("", text)


def _is_private_setting(key: str, value: Any) -> bool:
    """Return whether `value` may hold a credential, or a local path that cannot be relocated."""
    return is_secret_setting(key, value) or any(
        isinstance(item, str) and not Path(item).is_absolute() and _EMBEDDED_PATH.search(item)
        for item in (value if isinstance(value, list) else [value])
    )


def _check_code_unchanged(metadata: StudyMetadata) -> None:
    """Raise a `StudyError` if a source file's hash differs from the hash in `metadata`."""
    config = validate_config(Config, metadata.config)
    sources = [
        (config.get_strategy_base(name), x["source"]) for name, x in metadata.strategies.items()
    ]
    sources += [
        (config.learner, metadata.fingerprints["learner"]),
        (
            config.get_strategy_base(config.budget.first),
            metadata.fingerprints.get("initial_strategy", {}),
        ),
    ]
    module_paths = {name: Path(record["path"]) for name, record in metadata.user_modules.items()}
    for reference, source in sources:
        if not source.get("file"):
            continue
        path = registry.get_file_path(reference)
        expected_hashes = {path: source["file"]}
        for name in find_imported_modules(path, module_paths).keys() & module_paths.keys():
            expected_hashes[module_paths[name]] = metadata.user_modules[name]["hash"]
        for path, expected_hash in expected_hashes.items():
            if hash_source_file(path) != expected_hash:
                raise StudyError(f"{path} changed since the study ran; restore it to export")


def _collect_study_files(study: Study, metadata: StudyMetadata) -> dict[str, bytes | str]:
    runs = study.list_runs()
    paths = [study.get_run_path(*run) for run in runs]
    return {
        METADATA_FILE: format_metadata(metadata),
        **study.format_tables(runs),
        **{path.relative_to(study.directory).as_posix(): path.read_bytes() for path in paths},
    }


def _format_config(metadata: StudyMetadata, seeds: list[int]) -> str:
    """Return the TOML text of a config that covers `seeds` and all of `metadata.planned`."""

    def remove_nulls(table: RawConfig) -> RawConfig:
        return {
            key: remove_nulls(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None
        }

    runs = {
        "strategies": [name for name in metadata.planned if name != FULLY_SUPERVISED],
        "ceiling": FULLY_SUPERVISED in metadata.planned,
        "first_seed": seeds[0],
        "seeds": seeds[-1] - seeds[0] + 1,
    }
    return tomli_w.dumps(remove_nulls(metadata.config | runs))


def _format_splits(context: ExperimentContext, seeds: list[int]) -> str:
    """Return the text of `splits.csv` for `seeds`. The seed column is empty for a fixed split."""
    store, sizes = context.data.store, context.config.split

    def generate_rows(seed: int) -> Iterator[list[Any]]:
        split = create_split(seed, store, context.data.oracle, sizes)
        for cohort, tiles in {"pool": split.pool, **split.held_out}.items():
            members = store.tiles.iloc[tiles][["patient", "slide"]].drop_duplicates()
            for patient, slide in sorted(members.itertuples(index=False)):
                yield [seed if sizes.per_seed else "", cohort, patient, slide]

    rows = [row for seed in seeds[: None if sizes.per_seed else 1] for row in generate_rows(seed)]
    return format_csv(["seed", "cohort", "patient", "slide"], rows)


def _format_readme(metadata: StudyMetadata, relocator: _Relocator) -> str:
    environment, notes = metadata.environments[0], []
    if relocator.input_paths:
        paths = "".join(f"\n- `{path}`" for path in relocator.input_paths.values())
        notes.append(
            "`verify` and `run` need these inputs, as copies or links. Each is named after its key "
            f"in `study.toml`, and\n`data.csv` has the fingerprint of each slide.\n{paths}"
        )
    if relocator.code_files:
        notes.append(
            f"`verify` and `run` execute the files in `{_CODE_DIRECTORY}/`, so read them first. "
            "Install any other package\nthat they import with the same `-c` option."
        )
    if metadata.config["runtime"]["device"] == "cuda":
        notes.append("The study ran on a GPU. Without one, add `--set runtime.device=cpu`.")
    return _README.format(
        dataset=metadata.facts["dataset"],
        version=environment["versions"]["pathal"],
        commit=environment.get("git_commit") or "unknown",
        python=environment["versions"]["python"],
        python_series=environment["versions"]["python"].rpartition(".")[0],
        options="".join(f" --set {key}=..." for key in relocator.withheld_keys),
        notes="".join(f"\n{note}\n" for note in notes),
    )
