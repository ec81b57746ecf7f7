"""Zarr, WebDataset and HDF5 shards, each written by its stock library.

All three keep each field of each record as one run of bytes in a file. A container reports where those
runs start, and from there on one index and one reader serve them all.
"""

import importlib
import io
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gkd_offline.cache.codecs import Parts
from gkd_offline.cache.fields import Field
from gkd_offline.cache.manifest import Slot

Offsets = dict[str, list[int]]
ZARR_CHUNK_BYTES = 1 << 18


class Container:
    extension: str
    library: str

    def load_library(self) -> None:
        """Readers never need it. A build loads it before its writers fork, so that they do not each have to."""
        importlib.import_module(self.library)

    def data_file(self, field: Field) -> str:
        """The file that holds a field, as what follows the shard's name."""
        return self.extension

    def write(self, path: Path, fields: list[Field], slots: Sequence[Slot], records: Sequence[Parts]) -> Offsets:
        """Write a shard, and return where each record of each field starts in its data file."""
        raise NotImplementedError


def _columns(
    fields: list[Field], slots: Sequence[Slot], records: Sequence[Parts]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """The arrays of a columnar shard. Byte strings are joined, with an array of offsets beside them."""
    yield "image_view", np.array(slots, "<i8")
    for field in fields:
        values = [record[field.name] for record in records]
        yield field.name, np.stack(values) if field.shape else np.concatenate(values)
        if field.shape is None:
            yield f"{field.name}_offsets", np.array([*_starts(field, records), sum(map(len, values))], "<i8")


def _starts(field: Field, records: Sequence[Parts], base: int = 0) -> list[int]:
    return np.cumsum([base, *(record[field.name].nbytes for record in records[:-1])]).tolist()


class Zarr(Container):
    """A group for each shard. Each array in it is one Zarr v3 shard, with a chunk for each record."""

    extension = ".zarr"
    library = "zarr"

    def data_file(self, field: Field) -> str:
        return f".zarr/{field.name}/c" + "/0" * (1 + len(field.shape or ()))

    def write(self, path: Path, fields: list[Field], slots: Sequence[Slot], records: Sequence[Parts]) -> Offsets:
        import zarr

        group = zarr.create_group(path, zarr_format=3)
        for name, column in _columns(fields, slots, records):
            # Small rows share a chunk: zarr spends far longer on a chunk than on its bytes.
            rows = min(len(column), max(1, ZARR_CHUNK_BYTES // column[:1].nbytes))
            rows = 1 if name.endswith("tokens") and column.ndim > 1 else rows
            chunks = -(-len(column) // rows)
            rows = -(-len(column) // chunks)
            array = group.create_array(
                name,
                shape=column.shape,
                dtype=column.dtype,
                chunks=(rows, *column.shape[1:]),
                shards=(rows * chunks, *column.shape[1:]),
                compressors=None,
                config={"write_empty_chunks": True},
            )
            array[...] = column
        return {field.name: _starts(field, records) for field in fields}


class Hdf5(Container):
    """A file for each shard, with contiguous datasets."""

    extension = ".h5"
    library = "h5py"

    def write(self, path: Path, fields: list[Field], slots: Sequence[Slot], records: Sequence[Parts]) -> Offsets:
        import h5py

        # Through a Python file, a full disk is an ordinary OSError.
        with path.open("w+b") as stream, h5py.File(stream, "w") as file:
            for name, column in _columns(fields, slots, records):
                file.create_dataset(name, data=column, track_times=False)
            return {field.name: _starts(field, records, file[field.name].id.get_offset()) for field in fields}


class WebDataset(Container):
    """A tar for each shard, with the members IMAGE_VIEW.FIELD.EXTENSION."""

    extension = ".tar"
    library = "webdataset.writer"

    def write(self, path: Path, fields: list[Field], slots: Sequence[Slot], records: Sequence[Parts]) -> Offsets:
        from webdataset.writer import TarWriter

        keys = [f"{slot.image:09d}_{slot.view:04d}" for slot in slots]
        with path.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0) as writer:
            for key, record in zip(keys, records, strict=True):
                members = {f"{f.name}.{f.extension}": _member(f, record[f.name]) for f in fields}
                writer.write({"__key__": key, **members})
        with tarfile.open(path) as archive:
            ends = {member.name: member.offset_data + member.size for member in archive}
        return {
            f.name: [
                ends[f"{key}.{f.name}.{f.extension}"] - r[f.name].nbytes for key, r in zip(keys, records, strict=True)
            ]
            for f in fields
        }


def _member(field: Field, value: NDArray[Any]) -> bytes:
    if field.shape is None:
        return value.tobytes()
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(value), allow_pickle=False)
    return stream.getvalue()


CONTAINERS = {"zarr": Zarr(), "hdf5": Hdf5(), "webdataset": WebDataset()}
