"""Writers of DICOM series, multi-scene files and images with an ICC profile."""

import zlib

import imagecodecs
import numpy as np
import tifffile
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage

LINEAR_PROFILE = bytes(imagecodecs.cms_profile("linearrgb"))  # sRGB's primaries, with gamma 1
DICOM_TILE_SIZE = 64


def to_linear(pixels):
    """Apply the inverse of sRGB's transfer function, as IEC 61966-2-1 defines it."""
    values = pixels / 255
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    return (255 * linear).round().astype(np.uint8)


def pad_to_tiles(pixels, size=DICOM_TILE_SIZE):
    padding = [(0, -length % size) for length in pixels.shape[:2]]
    return np.pad(pixels, [*padding, (0, 0)], constant_values=255)


def write_dicom_level(path, pixels, series="2.25.1", mpp=None, icc_profile=None):
    """Write one uncompressed level of a series, padded to whole tiles."""
    padded, size = pad_to_tiles(pixels), DICOM_TILE_SIZE
    tiles = padded.reshape(len(padded) // size, size, -1, size, 3).swapaxes(1, 2)
    dataset = Dataset()
    dataset.update(
        {
            "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            "SOPClassUID": VLWholeSlideMicroscopyImageStorage,
            "SOPInstanceUID": f"{series}.{len(pixels)}", "SeriesInstanceUID": series,
            "DimensionOrganizationType": "TILED_FULL", "PhotometricInterpretation": "RGB",
            "SamplesPerPixel": 3, "PlanarConfiguration": 0, "PixelRepresentation": 0,
            "BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "Rows": size, "Columns": size,
            "TotalPixelMatrixRows": padded.shape[0], "TotalPixelMatrixColumns": padded.shape[1],
            "NumberOfFrames": tiles.shape[0] * tiles.shape[1], "PixelData": tiles.tobytes(),
        }
    )  # fmt: skip
    if mpp:
        measures, groups = Dataset(), Dataset()
        measures.PixelSpacing = [f"{mpp / 1000:.6f}"] * 2
        groups.PixelMeasuresSequence = [measures]
        dataset.SharedFunctionalGroupsSequence = [groups]
    if icc_profile:
        dataset.OpticalPathSequence = [Dataset()]
        dataset.OpticalPathSequence[0].ICCProfile = icc_profile
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_tiff(path, pixels, mpp=0.5, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    defaults = {"tile": (64, 64), "resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, metadata=None, **defaults | options)
    return path


def write_sparse_tiff(path, pixels, stored_indices):
    """Write a tiled TIFF that omits every tile whose row-major index is not in `stored_indices`."""
    padded = pad_to_tiles(pixels)
    tiles = padded.reshape(len(padded) // 64, 64, -1, 64, 3).swapaxes(1, 2).reshape(-1, 64, 64, 3)
    encoded = (zlib.compress(t.tobytes()) * (i in stored_indices) for i, t in enumerate(tiles))
    return write_tiff(path, encoded, shape=pixels.shape, dtype=np.uint8, compression="zlib")


def write_scenes(path, *scenes):
    """Write an OME-TIFF of `scenes`, each a (name, pixels, mpp); 4-D pixels are a z-stack."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, ome=True) as file:
        for name, pixels, mpp in scenes:
            metadata = {"Name": name, "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
            metadata["axes"] = "ZYXS"[-pixels.ndim :]
            file.write(pixels, photometric="rgb", tile=(64, 64), metadata=metadata)
    return path
