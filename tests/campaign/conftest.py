import pytest
from files import write_dataset
from labs import CampaignDriver


@pytest.fixture
def create_lab(tmp_path_factory):
    return lambda directory: CampaignDriver(directory, tmp_path_factory.getbasetemp())


@pytest.fixture
def lab(tmp_path, create_lab):
    """Create a campaign of 14 unlabelled patients, with test patient p00 and masks in `later/`."""
    return create_lab(write_dataset(tmp_path, 14, annotated_patients=(), splits=["test"]))
