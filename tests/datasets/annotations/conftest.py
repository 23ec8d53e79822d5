import pytest
from files import LABEL_MAP, create_flat_image, read_labels, save_image


@pytest.fixture
def slide_path(tmp_path):
    return save_image(tmp_path / "slide.png", create_flat_image(400, 400))


@pytest.fixture
def read_label_text(tmp_path, slide_path):
    """Return a function that writes a label file and calls `read_labels` on it."""

    def write_and_read_labels(name, text, label_map=LABEL_MAP):
        (tmp_path / name).write_text(text)
        return read_labels(tmp_path / name, slide_path, label_map)

    return write_and_read_labels
