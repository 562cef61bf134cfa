import base64
import gzip
import re
import struct
import tracemalloc
import zlib

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel import freesurfer, gifti
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from mssmplus_app.io import formats
from mssmplus_app.messages import InputError

READERS = {
    "lh.white": formats.read_surface,
    "lh.thickness": formats.read_vertex_values,
    "lh.cortex.label": lambda path: formats.read_label(path, 10242),
    "lh.aparc.annot": formats.read_parcellation,
    "orig.mgz": formats.read_volume,
    "maps.gii": formats.read_maps,
}


@pytest.fixture(scope="module")
def whole(template, tmp_path_factory):
    """The content of one good file for each reader."""
    folder = tmp_path_factory.mktemp("whole")
    formats.write_maps(folder / "maps.gii", "L", {"a": np.arange(100.0), "b": np.ones(100)})
    nib.MGHImage(np.arange(512, dtype=np.int16).reshape(8, 8, 8), np.eye(4)).to_filename(folder / "orig.mgz")
    return {path.name: path.read_bytes() for path in (*folder.iterdir(), *template.folder.glob("*/lh.*"))}


def test_freesurfers_own_files_read_as_in_nibabel(real_data):
    folder = real_data / "real/derivatives/freesurfer/sub-ecog"
    mesh, (coordinates, faces) = (
        formats.read_surface(folder / "surf/lh.white"),
        freesurfer.read_geometry(folder / "surf/lh.white"),
    )
    assert_array_equal(mesh.coordinates, coordinates)
    assert_array_equal(mesh.faces, faces)
    sulc, label = folder / "surf/lh.sulc", folder / "label/lh.cortex.label"
    assert_array_equal(formats.read_vertex_values(sulc), freesurfer.read_morph_data(sulc))
    assert_array_equal(np.flatnonzero(formats.read_label(label, mesh.n_vertices)), freesurfer.read_label(label))


@pytest.mark.parametrize("kind", ["uint8", "int16", "int32", "float32"])
def test_volumes_read_as_in_nibabel(tmp_path, rng, kind):
    image = nib.MGHImage(rng.integers(0, 200, (5, 6, 7)).astype(kind), np.diag([0.8, 1, 1.5, 1]))
    image.to_filename(tmp_path / "orig.mgz")
    voxels, affine = formats.read_volume(tmp_path / "orig.mgz")
    assert_array_equal(voxels, image.dataobj)
    assert_allclose(affine, image.header.get_vox2ras_tkr(), atol=1e-6)


def test_a_surface_in_scanner_coordinates_is_converted(tmp_path, rng):
    axes = Rotation.from_euler("xy", [10, 25], degrees=True).as_matrix()
    affine = nib.affines.from_matvec(axes * [1, 1.2, 0.9], [5, -9, 14])
    header = nib.MGHImage(np.zeros((8, 10, 12), np.uint8), affine).header
    geometry = dict(zip(("xras", "yras", "zras"), header["Mdc"], strict=True), cras=header["Pxyz_c"])
    geometry |= {"head": [2, 0, 20], "valid": "1", "filename": "x", "volume": [8, 10, 12], "voxelsize": header["delta"]}
    voxels, path = rng.uniform(0, 8, (3, 3)), tmp_path / "lh.white"
    freesurfer.write_geometry(path, nib.affines.apply_affine(affine, voxels), np.array([[0, 1, 2]]), "x", geometry)
    path.write_bytes(path.read_bytes().replace(struct.pack(">3i", 2, 0, 20), struct.pack(">3i", 2, 1, 20)))
    expected = nib.affines.apply_affine(header.get_vox2ras_tkr(), voxels)
    assert_allclose(formats.read_surface(path).coordinates, expected, atol=1e-4)


def test_labels_may_be_indented_and_have_windows_line_ends(tmp_path):
    (tmp_path / "x.label").write_bytes(b"#!ascii\r\n3\r\n  7 1.0 2 3 0\r\n1234567\t-1 2 3 0\r\n0 1 2 3 0\r\n\r\n")
    assert np.flatnonzero(formats.read_label(tmp_path / "x.label", 2_000_000)).tolist() == [0, 7, 1234567]


@pytest.mark.parametrize("encoding", ["ASCII", "B64BIN", "B64GZ"])
def test_maps_that_nibabel_wrote_are_read(tmp_path, rng, encoding):
    values = rng.normal(size=(4, 50)).astype(np.float32)
    names = [{"Name": "a & <b>"}, {}, {"Name": "twice"}, {"Name": "twice"}]
    arrays = [gifti.GiftiDataArray(v, encoding=encoding, meta=meta) for v, meta in zip(values, names, strict=True)]
    gifti.GiftiImage(darrays=arrays).to_filename(tmp_path / "x.gii")
    maps = formats.read_maps(tmp_path / "x.gii")
    assert list(maps) == ["a & <b>", "1", "2", "3"]
    assert_allclose(list(maps.values()), values, atol=1e-6)


def test_big_endian_data_in_wrapped_lines_are_read(tmp_path):
    path, values = tmp_path / "x.gii", np.arange(99, dtype=">f4")
    formats.write_maps(path, "L", {"a": np.zeros(99)})
    text = re.sub("<Data>[^<]*", f"<Data>\n{base64.encodebytes(values.tobytes()).decode()}", path.read_text())
    path.write_text(text.replace("LittleEndian", "BigEndian"))
    assert_array_equal(formats.read_maps(path)["a"], values)


def test_nibabel_reads_our_maps_and_labels(tmp_path, rng):
    values = rng.normal(size=(30, 2))
    formats.write_maps(tmp_path / "x.shape.gii", "R", {"a<": values[:, 0], "b": values[:, 1]})
    formats.write_labels(tmp_path / "x.label.gii", "L", np.array([0, 2, 1]), ["one", "t&o"])
    maps, labels = nib.load(tmp_path / "x.shape.gii"), nib.load(tmp_path / "x.label.gii")
    assert maps.meta["AnatomicalStructurePrimary"] == "CortexRight"
    assert [array.meta["Name"] for array in maps.darrays] == ["a<", "b"]
    assert_array_equal(maps.agg_data("shape"), values.T.astype(np.float32))
    assert labels.agg_data("label").tolist() == [0, 2, 1]
    assert labels.labeltable.get_labels_as_dict() == {0: "???", 1: "one", 2: "t&o"}
    regions, names = formats.read_parcellation(tmp_path / "x.label.gii")
    assert [names[region] for region in regions] == ["???", "t&o", "one"]


@pytest.mark.parametrize("name", READERS)
@given(share=st.floats(0, 0.98))
def test_a_file_cut_short_is_refused_by_name(whole, tmp_path_factory, name, share):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(whole[name][: int(share * len(whole[name]))])
    with pytest.raises(InputError, match=name):
        READERS[name](path)


def absurd_files(whole):
    billion, zeros = struct.pack(">i", 10**9), bytes(40 * 10**6)
    volume = gzip.decompress(whole["orig.mgz"])
    packed = re.sub(b"<Data>[^<]*", b"<Data>" + base64.b64encode(zlib.compress(zeros, 1)), whole["maps.gii"])
    return [
        ("lh.white", b"\xff\xff\xfex\n\n" + billion + billion + bytes(999)),
        ("lh.white", whole["lh.white"][:-4] + billion),
        ("lh.thickness", b"\xff\xff\xff" + billion + bytes(999)),
        ("lh.aparc.annot", billion + bytes(999)),
        ("lh.cortex.label", b"#\n1\n1000000000 0 0 0 0\n"),
        ("orig.mgz", gzip.compress(volume[:4] + billion + volume[8:])),
        ("orig.mgz", gzip.compress(volume + zeros, 1)),
        ("maps.gii", whole["maps.gii"].replace(b'Dim0="100"', b'Dim0="1000000000"')),
        ("maps.gii", packed.replace(b"Base64Binary", b"GZipBase64Binary")),
        ("maps.gii", whole["maps.gii"].replace(b"<GIFTI", b'<!DOCTYPE a [<!ENTITY b "c">]><GIFTI')),
    ]


def test_absurd_files_are_refused_in_little_memory(whole, tmp_path):
    for name, content in absurd_files(whole):
        (tmp_path / name).write_bytes(content)
        tracemalloc.start()
        with pytest.raises(InputError, match=f"{name} is damaged"):
            READERS[name](tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20e6, name
