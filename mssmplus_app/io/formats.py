"""FreeSurfer's and GIFTI's file formats. No size that a file states is believed, and errors name the file."""

import math
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mssmplus_app.io import gifti
from mssmplus_app.io.freesurfer import absence
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.surface.mesh import Mesh

STRUCTURES = {"L": "CortexLeft", "R": "CortexRight"}
MAX_VERTICES = 2_000_000
MAX_BYTES = 300 * 10**6  # of one file, packed or unpacked: a conformed volume at 0.4 mm has 262 MB
MGH_HEADER_BYTES, MGH_MAX_TRAILER_BYTES = 284, 4 * 2**20
MGH_TYPES = {0: ">u1", 1: ">i4", 3: ">f4", 4: ">i2", 10: ">u2"}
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
        coordinates, faces = _gifti(path).arrays if path.suffix == ".gii" else _geometry(path.read_bytes())
        mesh = Mesh(coordinates.astype(np.float32, order="C"), faces.astype(np.int32, order="C"))
        if not np.abs(mesh.coordinates).max() < 1e4:
            raise ValueError("a coordinate is no number, or lies metres away")
        if mesh.faces.min() < 0 or mesh.faces.max() >= mesh.n_vertices:
            raise ValueError("a face names a vertex that does not exist")
        return mesh


def _geometry(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    if not (opening := re.match(rb"\xff\xff\xfe[^\n]*\n[^\n]*\n", content)):
        raise ValueError("it is no triangle surface")
    n_vertices, n_faces = struct.unpack_from(">2i", content, opening.end())
    coordinates = _records(content, opening.end() + 8, ">3f4", n_vertices, "vertices")
    faces = _records(content, opening.end() + 8 + coordinates.nbytes, ">3i4", n_faces, "faces", 2 * MAX_VERTICES)
    trailer = content[opening.end() + 8 + coordinates.nbytes + faces.nbytes :]
    if trailer.startswith(IN_SCANNER_FRAME):
        stated = {name: text.split() for name, text in re.findall(rb"([xyzc]ras) *=(.*)", trailer)}
        *axes, centre = (np.array(stated[name], float) for name in (b"xras", b"yras", b"zras", b"cras"))
        coordinates = (coordinates - centre) @ np.linalg.inv(axes) @ tkregister((0, 0, 0), (1, 1, 1))[:3, :3].T
    return coordinates, faces


def _records(content: bytes, start: int, kind: str, count: int, what: str, limit: int = MAX_VERTICES) -> np.ndarray:
    if not 0 < count <= limit:
        raise ValueError(f"its header claims {count:,} {what}; the limit is {limit:,}")
    if start + count * np.dtype(kind).itemsize > len(content):
        raise ValueError(f"it is too short for its {count:,} {what}")
    return np.frombuffer(content, kind, count, start)


def tkregister(shape: Sequence[int], voxel_mm: Sequence[float]) -> np.ndarray:
    """The affine from a volume's voxels to the frame of FreeSurfer's surfaces."""
    affine = np.eye(4)
    affine[:3, :3] = np.array([[-1, 0, 0], [0, 0, 1], [0, -1, 0]]) * voxel_mm
    affine[:3, 3] = -affine[:3, :3] @ shape / 2
    return affine


def read_volume(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The voxels of an MGH or MGZ file, and its ``tkregister`` affine."""
    with reading(path):
        content = path.read_bytes()
        packed = content.startswith(b"\x1f\x8b")
        header = zlib.decompressobj(31).decompress(content[:65536], MGH_HEADER_BYTES) if packed else content
        version, nx, ny, nz, frames, code, _, has_geometry, *voxel_mm = struct.unpack_from(">7ih3f", header)
        voxel_mm = voxel_mm if has_geometry > 0 else [1, 1, 1]
        if version != 1 or code not in MGH_TYPES or frames != 1 or not all(0 < size < 100 for size in voxel_mm):
            raise ValueError("it is not one MGH volume")
        kind, shape = np.dtype(MGH_TYPES[code]), (nx, ny, nz)
        count, limit = math.prod(shape), MAX_BYTES // kind.itemsize
        if packed and 0 < count <= limit:
            content = gifti.inflate(content, MGH_HEADER_BYTES + count * kind.itemsize + MGH_MAX_TRAILER_BYTES)
        voxels = _records(content, MGH_HEADER_BYTES, kind.str, count, "voxels", limit).reshape(shape, order="F")
        return voxels if kind.itemsize == 1 else voxels.astype(np.float32), tkregister(shape, voxel_mm)


def read_vertex_values(path: Path) -> np.ndarray:
    """One float32 value a vertex, from a curvature-format, MGH or GIFTI file."""
    with reading(path):
        if path.suffix in (".gii", ".mgh"):
            values = _gifti(path).arrays[0] if path.suffix == ".gii" else read_volume(path)[0]
        elif (content := path.read_bytes()).startswith(b"\xff\xff\xff"):
            values = _records(content, 15, ">f4", int.from_bytes(content[3:7]), "vertices")
        else:
            raise ValueError("it is not in FreeSurfer's curvature format")
        return values.astype(np.float32).ravel(order="F")


def read_label(path: Path, n_vertices: int) -> np.ndarray:
    """A FreeSurfer label as a boolean mask."""
    with reading(path):
        _, count, rows = path.read_bytes().split(b"\n", 2)
        vertices = _first_column(rows)
        if len(vertices) != int(count):
            raise ValueError(f"it lists {len(vertices):,} of its {int(count):,} vertices")
        if (vertices >= n_vertices).any():
            raise ValueError(f"it names vertex {vertices.max():,} of a surface that has {n_vertices:,}")
        return np.bincount(vertices, minlength=n_vertices) > 0


def _first_column(rows: bytes) -> np.ndarray:
    """The whole number that opens each line. The coordinates after it would take ten times as long to parse."""
    text = np.frombuffer(b"\n" + rows + bytes(9), np.uint8)
    starts = np.flatnonzero(text == ord("\n")) + 1
    if np.isin(text[starts], list(b" \t")).any():
        return _first_column(b"\n".join(row.strip() for row in rows.splitlines()))
    starts = starts[text[starts] - np.uint8(ord("0")) < 10]
    numbers, unfinished = np.zeros(len(starts), np.int64), np.ones(len(starts), bool)
    for column in range(8):
        digits = text[starts + column] - np.uint8(ord("0"))
        unfinished &= digits < 10
        numbers = np.where(unfinished, 10 * numbers + digits, numbers)
    return numbers


def read_parcellation(path: Path) -> tuple[np.ndarray, list[str]]:
    """Each vertex's index into the names, -1 where it has none, from an annotation or a GIFTI label file."""
    with reading(path):
        if path.suffix == ".annot":
            from nibabel.freesurfer import read_annot

            content = path.read_bytes()
            _records(content, 4, ">2i4", int.from_bytes(content[:4]), "vertices")
            regions, _, names = read_annot(path)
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


def write_labels(path: Path, hemi: str, labels: np.ndarray, names: Sequence[str]) -> None:
    """``labels`` count from 1 into ``names``; 0 is outside."""
    colours = np.random.default_rng(0).uniform(0.15, 1, (len(names) + 1, 3))
    table = [(name, (*colours[key], int(key > 0))) for key, name in enumerate(["???", *names])]
    path.write_bytes(b"".join(gifti.encode(STRUCTURES[hemi], {"supervertex": labels}, table)))
