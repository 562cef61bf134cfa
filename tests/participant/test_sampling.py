import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from mssmplus_app.features import CONTRAST_MAPS
from mssmplus_app.io import formats
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.resampling import resample
from mssmplus_app.surface.sampling import Volume, sample_along_normals, sample_profiles, vertex_normals

OCTAHEDRON = Mesh(
    np.vstack([np.eye(3), -np.eye(3)]),
    np.array([[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2], [1, 0, 5], [3, 1, 5], [4, 3, 5], [0, 4, 5]]),
)


def triangle_at(point):
    """Its normal is +z."""
    return Mesh(np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0.0]]) + point, np.array([[0, 1, 2]]))


def test_contrast_is_exact_on_an_oblique_anisotropic_grid():
    shape, affine = (70, 50, 36), np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", [20, -35, 50], degrees=True).as_matrix() * [-0.7, 1.1, 1.6]
    affine[:3, 3] = [1, -2, 3] - affine[:3, :3] @ shape / 2

    def intensity(points_mm):
        return 100 + points_mm @ [1.0, -0.5, 0.8]

    volume = Volume(intensity(nib.affines.apply_affine(affine, np.indices(shape).transpose(1, 2, 3, 0))), affine)
    outward, thickness = OCTAHEDRON.coordinates, np.linspace(1.5, 4, 6)

    contrast = sample_profiles(volume, Mesh(12 * outward, OCTAHEDRON.faces), thickness).contrast

    for name, values in zip(CONTRAST_MAPS, contrast.T, strict=True):
        percent, micrometres = (int(part[1:]) for part in name.split("_")[1:])
        gray = intensity(outward * (12 + percent / 100 * thickness[:, None]))
        assert_allclose(values, gray / intensity(outward * (12 - micrometres / 1000)), rtol=1e-6)


def test_contrast_agrees_with_freesurfers(real_data):
    folder = real_data / "oracles/contrast"
    volume = Volume(formats.read_volume(folder / "nu.mgz")[0], nib.load(folder / "nu.mgz").affine)
    thickness, expected = (formats.read_vertex_values(folder / name) for name in ("lh.thickness", "lh.w-g.pct.mgh"))
    depths = np.column_stack([0.3 * thickness, np.full_like(thickness, -1)])

    samples = sample_along_normals(volume, formats.read_surface(folder / "lh.smoothwm.surf.gii"), depths)

    gray, white = samples[expected != 0].T
    percent = 200 * (white - gray) / (white + gray)
    assert np.corrcoef(percent, expected[expected != 0])[0, 1] >= 0.90
    assert percent.mean() == pytest.approx(expected[expected != 0].mean(), abs=0.5)


@given(st.tuples(*[st.floats(-0.49, 3.49)] * 3))
def test_trilinear_equals_scipys_up_to_the_edges(point):
    voxels = np.random.default_rng(0).random((4, 4, 4))
    sample = sample_along_normals(Volume(voxels, np.eye(4)), triangle_at(point), np.zeros((3, 1)))[0]
    assert_allclose(sample, map_coordinates(voxels, np.transpose([point]), order=1, mode="nearest"), rtol=1e-6)


def test_nearest_rounds_halves_up_and_the_outside_is_nan():
    volume = Volume(np.broadcast_to(np.arange(1.0, 5), (4, 4, 4)).copy(), np.eye(4))
    depths = np.tile([0.5, 1.5, 2.5, 3.4, 3.5, -0.5, np.nan], (3, 1))
    samples = sample_along_normals(volume, triangle_at(1.0 * np.array([1, 1, 0])), depths, method="nearest")
    assert_array_equal(samples[0], [2, 3, 4, 4, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("value", [0, -3, np.inf, np.nan])
def test_impossible_intensities_are_invalid(value):
    profiles = sample_profiles(Volume(np.full((9, 9, 9), float(value)), np.eye(4)), triangle_at(3.3), np.ones(3))
    assert np.isnan(profiles.contrast).all()


@given(st.tuples(*[st.floats(1, 6)] * 3), st.sampled_from(["trilinear", "nearest"]))
def test_no_sample_is_mixed_with_a_blank_voxel(point, method):
    voxels = np.full((9, 9, 12), 100.0)
    voxels[:, 4:] = 0
    profiles = sample_profiles(Volume(voxels, np.eye(4)), triangle_at(point), np.ones(3), method=method)
    samples = np.hstack([profiles.gray, profiles.white])
    assert_allclose(samples[~np.isnan(samples)], 100, rtol=1e-6)
    assert point[1] > 3 or not np.isnan(samples[0]).any()


def test_an_absurd_ratio_is_invalid_even_without_a_zero(template):
    mesh = Mesh(template.hemispheres[0].sphere.coordinates / 5 + 25, template.hemispheres[0].sphere.faces)
    voxels = np.full((50, 50, 50), 100.0)
    voxels[:7], voxels[-5:] = 1, 3000
    contrast = sample_profiles(Volume(voxels, np.eye(4)), mesh, np.full(mesh.n_vertices, 2.5)).contrast
    assert 1 / 3.01 < np.nanmin(contrast) <= np.nanmax(contrast) < 3.01 and np.isnan(contrast).mean() < 0.15


def test_a_mesh_takes_nibabels_arrays(template):
    mesh = Mesh(*nib.freesurfer.read_geometry(template.folder / "surf/lh.white"))
    a, b, c = mesh.coordinates[mesh.faces.T]
    assert mesh.vertex_areas.sum() == pytest.approx(np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2)
    assert_allclose(vertex_normals(mesh), vertex_normals(template.hemispheres[0].white))


VOLUME, POINTS = Volume(np.ones((4, 4, 4), ">i2"), np.eye(4)), OCTAHEDRON.coordinates
MISTAKES = {
    "coordinates must be numbers": lambda: Mesh(POINTS[:, :2], OCTAHEDRON.faces),
    "coordinates must be finite": lambda: Mesh(POINTS * np.nan, OCTAHEDRON.faces),
    "faces must be integers": lambda: Mesh(POINTS, OCTAHEDRON.faces * 1.0),
    "does not exist": lambda: Mesh(POINTS, OCTAHEDRON.faces + 1),
    "mask must hold": lambda: OCTAHEDRON.largest_piece(np.arange(6)),
    "3D array": lambda: Volume(np.ones((4, 4, 4, 2)), np.eye(4)),
    "can be inverted": lambda: Volume(np.ones((4, 4, 4)), np.zeros((4, 4))),
    "thickness_mm must": lambda: sample_profiles(VOLUME, OCTAHEDRON, np.ones(5)),
    "depths_mm must": lambda: sample_along_normals(VOLUME, OCTAHEDRON, np.ones(6)),
    "method must": lambda: sample_profiles(VOLUME, OCTAHEDRON, np.ones(6), method="cubic"),
    "source must be numbers": lambda: resample(np.ones((6, 1)), POINTS[:, :2], POINTS),
    "target must be numbers": lambda: resample(np.ones((6, 1)), POINTS, POINTS.T),
    "values must be": lambda: resample(np.ones((5, 1)), POINTS, POINTS),
    "wanted must hold": lambda: resample(np.ones((6, 1)), POINTS, POINTS, [0, 2]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_argument_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_normals_weigh_large_and_small_faces_alike():
    corner = Mesh(np.array([[0, 0, 0], [50, 0, 0], [0, 1, 0], [0, 0, 1.0]]), np.array([[0, 1, 2], [0, 2, 3]]))
    assert_allclose(vertex_normals(corner)[0], np.array([1, 0, 1]) / np.sqrt(2))
