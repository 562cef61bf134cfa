"""FreeSurfer's and GIFTI's file formats, with errors that name the file.

nibabel reads FreeSurfer's files. It reserves whatever memory a header asks for, so the sizes are checked first.
"""

import math
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from nibabel import freesurfer

from mssmplus_app.io import gifti
from mssmplus_app.io.freesurfer import absence
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.surface.mesh import Mesh

STRUCTURES = {"L": "CortexLeft", "R": "CortexRight"}
MAX_VERTICES = 2_000_000
MAX_BYTES = 300 * 10**6  # of one file, packed or unpacked: a conformed volume at 0.4 mm has 262 MB
MGH_FIELDS_BYTES, MGH_HEADER_BYTES, MGH_MAX_TRAILER_BYTES = 90, 284, 4 * 2**20
CONFORMED_AXES = ((-1, 0, 0), (0, 0, 1), (0, -1, 0))  # left, inferior, anterior
IN_SCANNER_FRAME = struct.pack(">3i", 2, 1, 20)  # useRealRAS is set, and the volume's geometry follows


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a reader raises into a message that names the file."""
    if not path.is_file():
        raise InputError(absence(path), Exit.MISSING_INPUT)
    try:
        if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes; the limit is {MAX_BYTES:,}" if size else "it is empty")
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or error}). Check its permissions.") from error
    except Exception as error:  # nibabel raises anything, bare Exception included
        raise InputError(f"{path} is damaged or incomplete ({error}). Copy or make it again.") from error


def read_surface(path: Path) -> Mesh:
    """A FreeSurfer surface, in the tkregister frame, or a GIFTI surface as it is stored."""
    with reading(path):
        coordinates, faces = _gifti(path).arrays if path.suffix == ".gii" else _geometry(path)
        if not np.abs(coordinates).max() < 1e4:
            raise ValueError("a coordinate is no number, or lies metres away")
        return Mesh(coordinates.astype(np.float32), faces.astype(np.int32))


def _geometry(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with path.open("rb") as file:
        if not (opening := re.match(rb"\xff\xff\xfe[^\n]*\n[^\n]*\n(.{8})", file.read(4096), re.DOTALL)):
            raise ValueError("it is no triangle surface")
        n_vertices, n_faces = struct.unpack(">2i", opening[1])
        _check_count(path, n_vertices, "vertices", opening.end() + 12 * n_vertices)
        _check_count(path, n_faces, "faces", end := opening.end() + 12 * (n_vertices + n_faces), 2 * MAX_VERTICES)
        file.seek(end)
        trailer = file.read(4096)
    coordinates, faces = freesurfer.read_geometry(path)
    if trailer.startswith(IN_SCANNER_FRAME):  # FreeSurfer converts such a surface, but nibabel does not
        stated = {name: text.split() for name, text in re.findall(rb"([xyzc]ras) *=(.*)", trailer)}
        *axes, centre = (np.array(stated[name], float) for name in (b"xras", b"yras", b"zras", b"cras"))
        coordinates = (coordinates - centre) @ np.linalg.inv(axes) @ np.transpose(CONFORMED_AXES)
    return coordinates, faces


def _check_count(path: Path, count: int, what: str, n_bytes: int, limit: int = MAX_VERTICES) -> None:
    if not 0 < count <= limit:
        raise ValueError(f"its header claims {count:,} {what}; the limit is {limit:,}")
    if n_bytes > path.stat().st_size:
        raise ValueError(f"it is too short for its {count:,} {what}")


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def read_volume(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The voxels of an MGH or MGZ file, and the affine from them to the frame of FreeSurfer's surfaces."""
    with reading(path):
        content = path.read_bytes()
        packed = content.startswith(b"\x1f\x8b")
        opening = zlib.decompressobj(31).decompress(content[:65536], MGH_HEADER_BYTES) if packed else content
        header = freesurfer.mghformat.MGHHeader(opening[:MGH_FIELDS_BYTES])
        shape, kind = [int(size) for size in header.get_data_shape()], header.get_data_dtype()
        if len(shape) != 3 or not all(0 < size < 100 for size in header.get_zooms()):
            raise ValueError("it is not one MGH volume")
        if not 0 < (n_bytes := math.prod(shape) * kind.itemsize) <= MAX_BYTES:
            raise ValueError(f"its header claims {math.prod(shape):,} voxels; the limit is {MAX_BYTES:,} bytes")
        # Unpacked in one piece, orig.mgz is read in 18 ms. nibabel.load takes 57 ms.
        content = gifti.inflate(content, MGH_HEADER_BYTES + n_bytes + MGH_MAX_TRAILER_BYTES) if packed else content
        voxels = np.ndarray(shape, kind, content, MGH_HEADER_BYTES, order="F")
        return voxels if kind.itemsize == 1 else voxels.astype(np.float32), header.get_vox2ras_tkr().astype(float)


def read_vertex_values(path: Path) -> np.ndarray:
    """One float32 value a vertex, from a curvature-format, MGH or GIFTI file."""
    with reading(path):
        if path.suffix in (".gii", ".mgh"):
            values = _gifti(path).arrays[0] if path.suffix == ".gii" else read_volume(path)[0]
        elif (opening := _opening(path)).startswith(b"\xff\xff\xff"):
            _check_count(path, count := int.from_bytes(opening[3:7]), "vertices", 15 + 4 * count)
            values = freesurfer.read_morph_data(path)
        else:
            raise ValueError("it is not in FreeSurfer's curvature format")
        return values.astype(np.float32).ravel(order="F")


def read_label(path: Path, n_vertices: int) -> np.ndarray:
    """A FreeSurfer label as a boolean mask."""
    with reading(path):
        with path.open("rb") as file:
            _, count, first_row = file.readline(), int(file.readline()), file.readline()
        vertices = freesurfer.read_label(path) if first_row.strip() else np.empty(0, int)
        if len(vertices) != count:
            raise ValueError(f"it lists {len(vertices):,} of its {count:,} vertices")
        if (vertices >= n_vertices).any():
            raise ValueError(f"it names vertex {vertices.max():,} of a surface that has {n_vertices:,}")
        return np.bincount(vertices, minlength=n_vertices) > 0


def read_parcellation(path: Path) -> tuple[np.ndarray, list[str]]:
    """Each vertex's index into the names, -1 where it has none, from an annotation or a GIFTI label file."""
    with reading(path):
        if path.suffix == ".annot":
            _check_count(path, count := int.from_bytes(_opening(path)[:4]), "vertices", 4 + 8 * count)
            regions, _, names = freesurfer.read_annot(path)
            return regions, [name.decode() for name in names]
        image = _gifti(path)
        keys, regions = np.unique(image.arrays[0], return_inverse=True)
        return regions, [image.labels.get(key) or "unknown" for key in keys]


def read_maps(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a GIFTI file by their ``Name``, or by their position where they have none of their own."""
    with reading(path):
        image = _gifti(path)
    names = [name if name and image.names.count(name) == 1 else str(i) for i, name in enumerate(image.names)]
    return dict(zip(names, image.arrays, strict=True))


def _gifti(path: Path) -> gifti.Gifti:
    return gifti.decode(path.read_bytes(), MAX_BYTES)


def write_maps(path: Path, hemi: str, maps: Mapping[str, np.ndarray]) -> None:
    with path.open("wb") as file:
        file.writelines(gifti.encode(STRUCTURES[hemi], maps))


def write_labels(path: Path, hemi: str, labels: np.ndarray, names: Sequence[str], title: str = "supervertex") -> None:
    """``labels`` count from 1 into ``names``, and 0 is outside. ``title`` names the array."""
    colours = np.random.default_rng(0).uniform(0.15, 1, (len(names) + 1, 3))
    table = [(name, (*colours[key], int(key > 0))) for key, name in enumerate(["???", *names])]
    path.write_bytes(b"".join(gifti.encode(STRUCTURES[hemi], {title: labels}, table)))
