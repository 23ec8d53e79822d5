import pytest

from pathal.benchmark.config.loading import parse_override, read_config_file
from pathal.common.errors import PathalError
from pathal.datasets.manifest.dataset import read_dataset_config

DEEP_ARRAY = "a=" + "[" * 5000 + "]" * 5000
DEEP_KEY = "a." * 900 + "a=1"


@pytest.mark.parametrize("read", [read_config_file, read_dataset_config])
@pytest.mark.parametrize(
    "text",
    [DEEP_ARRAY, DEEP_KEY, "[" + '"a" . ' * 900 + "a]", "a={" + DEEP_KEY + "}"],
    ids=["array", "key", "table", "inline table"],
)
def test_toml_readers_reject_deep_nesting(tmp_path, read, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(PathalError, match=r"a\.toml: .* more than 32 deep"):
        read(tmp_path / "a.toml")


@pytest.mark.parametrize("text", [DEEP_ARRAY, DEEP_KEY], ids=["array", "key"])
def test_parse_override_rejects_deep_nesting(text):
    with pytest.raises(PathalError, match=r"--set a.* more than 32 deep"):
        parse_override(text)


def test_read_config_file_accepts_long_lines_of_floats(tmp_path):
    (tmp_path / "a.toml").write_text("a.b = [\n" + "0.5, " * 100 + "]")
    assert read_config_file(tmp_path / "a.toml") == {"a": {"b": [0.5] * 100}}
