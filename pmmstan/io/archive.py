"""A JSON header and named arrays in one NetCDF file, written atomically and verified by a checksum."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pmmstan.cache import write_atomically
from pmmstan.errors import StorageError
from pmmstan.numerics.arrays import Array

FORMAT = "pmmstan fit"
FORMAT_VERSION = 4

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MIN_COMPRESSION_BYTES = 4096  # below this a chunk index costs more than compression saves


def convert_to_path(path: Any) -> Path:
    try:
        return Path(os.fsdecode(path)).expanduser()
    except TypeError, RuntimeError:
        raise StorageError(f"{path!r:.80} is not a path. Give a file name such as 'fit.nc'.") from None


def build_corruption_error(file: Path, reason: str) -> StorageError:
    return StorageError(f"{str(file)!r} is truncated or damaged ({reason}). Copy it again, or fit and save again.")


def write_archive(file: Path, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Write `header` and `arrays` to `file`. Slashes in an array's name denote nested groups."""
    import h5netcdf

    arrays = {"header": np.frombuffer(json.dumps(header).encode("ascii"), "S1"), **arrays}
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as root:
        for name, array in arrays.items():
            _write_array(root, name, array)
        root.attrs.update(
            format=np.bytes_(FORMAT), format_version=FORMAT_VERSION, sha256=np.bytes_(_compute_checksum(arrays))
        )
    try:
        # Replacing a file must preserve symbolic links and permissions.
        target = file.resolve()
        if target.exists() and not target.is_file():
            raise StorageError(f"{str(file)!r} is a directory or a device. Give a file name such as 'fit.nc'.")
        write_atomically(target, buffer.getvalue(), preserve_permissions=True)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"Cannot write {str(file)!r}: {getattr(error, 'strerror', None) or error}. "
            "Any file there is unchanged. Choose a writable directory with free space."
        ) from error


def _write_array(root: Any, path: str, array: Array) -> None:
    *groups, name = path.split("/")
    group = root
    for group_name in groups:
        group = group.groups[group_name] if group_name in group.groups else group.create_group(group_name)
    dimensions = {f"{name}_dim_{axis}": size for axis, size in enumerate(array.shape)}
    group.dimensions.update(dimensions)
    compression_options = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
    variable = group.create_variable(
        name,
        tuple(dimensions),
        data=array.astype(np.int8) if array.dtype == bool else array,
        **(compression_options if array.nbytes >= _MIN_COMPRESSION_BYTES else {}),
    )
    if array.dtype == bool:
        variable.attrs["dtype"] = np.bytes_("bool")  # NetCDF has no such type; this is xarray's convention
    if array.ndim > 1 and abs(array.strides[0]) < abs(array.strides[-1]):
        variable.attrs["order"] = np.bytes_("F")  # memory layout affects the rounding of sums


def read_archive(file: Path) -> tuple[dict[str, Any], dict[str, Array], int]:
    """Return the header, the arrays and the format version."""
    # h5netcdf reads the dimension lists, where one corrupt byte can send HDF5 into an infinite loop, so use h5py.
    import h5py

    try:
        stream = file.open("rb")
    except (OSError, ValueError) as error:
        raise StorageError(
            f"Cannot read {str(file)!r}: {getattr(error, 'strerror', None) or error}. "
            "Give the path of a file that Fit.save wrote."
        ) from error
    with stream:
        if not _SIGNATURE.startswith(stream.read(len(_SIGNATURE))):
            raise _build_format_error(file)
        try:
            with h5py.File(stream, "r") as root:
                _validate_format(file, root.attrs)
                arrays, checksum = dict(_read_arrays(root, "")), root.attrs["sha256"].decode()
                format_version = int(np.squeeze(root.attrs["format_version"]))
        except StorageError, MemoryError:
            raise
        except Exception as error:  # h5py raises many exception types for a corrupt file
            raise build_corruption_error(file, f"{error}") from error
    if _compute_checksum(arrays) != checksum:
        raise build_corruption_error(file, "its checksum does not match")
    return json.loads(arrays.pop("header").tobytes()), arrays, format_version


def _build_format_error(file: Path) -> StorageError:
    return StorageError(f"{str(file)!r} is not a saved pmmstan fit. Only files that Fit.save wrote can be loaded.")


def _validate_format(file: Path, attributes: Mapping[str, Any]) -> None:
    if "format" not in attributes or np.asarray(attributes["format"], str).tolist() != FORMAT:
        raise _build_format_error(file)
    if (format_version := int(np.squeeze(attributes["format_version"]))) > FORMAT_VERSION:
        raise StorageError(
            f"{str(file)!r} has format version {format_version}, which is newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade pmmstan from the source that you installed it from."
        )


def _read_arrays(group: Any, prefix: str) -> Iterator[tuple[str, Array]]:
    for name in group:
        member = group[name]
        if isinstance(member, Mapping):
            yield from _read_arrays(member, f"{prefix}{name}/")
        elif not member.is_scale:  # a NetCDF dimension
            dtype = bool if "dtype" in member.attrs else None
            yield prefix + name, np.asarray(member[...], dtype, order="F" if "order" in member.attrs else "C")


def _compute_checksum(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        dtype = array.dtype.newbyteorder("<")
        digest.update(json.dumps([name, dtype.str, array.shape]).encode())
        digest.update(array.astype(dtype, copy=False).tobytes())
    return digest.hexdigest()
