"""Tracks the suggestions that have been neither annotated nor released."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from pathal.campaign.coordinates import INVALID_INDEX, CoordinateMapper
from pathal.campaign.state import Batch, Location
from pathal.campaign.units import UNIT_TYPES
from pathal.common.types import IndexArray


class PendingTracker:
    """Finds the pending suggestions of a batch, given the current annotations and answers."""

    def __init__(
        self,
        tiles: pd.DataFrame,
        mapper: CoordinateMapper,
        answered_indices: IndexArray,
        excluded_patients: Collection[str],
    ) -> None:
        self._tiles, self._mapper, self._answered_indices = tiles, mapper, answered_indices
        self._is_done = tiles.done.to_numpy(bool)
        self._excluded_patients = set(excluded_patients)

    def count_labelled_pixels(self, patients: Collection[str]) -> dict[str, int]:
        """Return the number of labelled mask pixels of each of `patients`."""
        tiles = self._tiles[self._tiles.patient.isin(patients)]
        counts = tiles.outlined.groupby(tiles.patient).sum()
        return {patient: int(counts.get(patient, 0)) for patient in patients}

    def get_pending_patients(self, batch: Batch) -> list[str]:
        """Return the patients of a patient `batch` who have gained no labels since that batch."""
        if not UNIT_TYPES[batch.unit].is_patient:
            return []
        unfinished_patients = set(self._tiles.patient[~self._is_done].unique())
        counts = self.count_labelled_pixels(unfinished_patients & self._get_active_patients(batch))
        return [patient for patient in counts if counts[patient] <= batch.outlined.get(patient, 0)]

    def get_pending_locations(self, batch: Batch) -> list[Location]:
        """Return the points, patches or ROIs of `batch` that are neither labelled nor released."""
        patients = self._get_active_patients(batch)
        locations = [location for location in batch.asked if location.patient in patients]
        if UNIT_TYPES[batch.unit].has_rois:
            indices = self._mapper.find_tile_indices(locations)
            is_done = self._is_done[indices]
        else:
            indices = self._mapper.find_point_indices(locations)
            is_done = np.isin(indices, self._answered_indices)
        return [locations[i] for i in np.flatnonzero(~is_done & (indices != INVALID_INDEX))]

    def _get_active_patients(self, batch: Batch) -> set[str]:
        return set(batch.patients) - set(batch.released) - self._excluded_patients
