import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.spatial import ConvexHull, KDTree

from mssmplus_app.io import formats
from mssmplus_app.surface.gyrification import local_gyrification
from mssmplus_app.surface.mesh import Mesh

RADIUS_MM, RIDGES = 40, 40


@pytest.fixture(scope="module")
def globe():
    """A unit sphere of evenly spread vertices."""
    steps = np.arange(80_000) + 0.5
    height, longitude = 1 - 2 * steps / len(steps), np.pi * (1 + 5**0.5) * steps
    points = np.column_stack([*(np.sqrt(1 - height**2) * [np.cos(longitude), np.sin(longitude)]), height])
    return Mesh(points, ConvexHull(points).simplices)


def corrugated(globe, depth_mm):
    """Grooves along the parallels, 6 mm apart, under crests that lie on the sphere."""
    radius = RADIUS_MM - depth_mm * (1 - np.cos(RIDGES * np.arccos(globe.coordinates[:, 2]))) / 2
    return Mesh(globe.coordinates * radius[:, None], globe.faces)


def corrugated_area_ratio(depth_mm):
    def ring(angle):
        radius = RADIUS_MM - depth_mm * (1 - np.cos(RIDGES * angle)) / 2
        return 2 * np.pi * radius * np.sin(angle) * np.hypot(radius, depth_mm * RIDGES * np.sin(RIDGES * angle) / 2)

    return quad(ring, 0, np.pi, limit=500)[0] / (4 * np.pi * RADIUS_MM**2)


def test_a_sphere_has_index_one(globe):
    assert_allclose(local_gyrification(corrugated(globe, 0)), 1, atol=0.02)


@pytest.mark.parametrize("depth_mm", [3, 7])
def test_a_corrugated_sphere_has_its_area_ratio(globe, depth_mm):
    assert_allclose(local_gyrification(corrugated(globe, depth_mm)), corrugated_area_ratio(depth_mm), rtol=0.05)


def test_a_surface_in_two_pieces_is_refused(globe):
    with pytest.raises(ValueError, match="2 pieces"):
        local_gyrification(Mesh(np.vstack([globe.coordinates * RADIUS_MM, [0, 0, 0]]), globe.faces))


@pytest.mark.parametrize("scale", [0.04, 40_000, np.nan])
def test_a_surface_of_absurd_size_is_refused(globe, scale):
    with pytest.raises(ValueError, match=r"no hemisphere|must be finite"):
        local_gyrification(Mesh(globe.coordinates * scale, globe.faces))


def test_a_real_brain_has_freesurfer_s_usual_pattern(real_data, fsaverage):
    side, surf = fsaverage.hemispheres[0], real_data / "real/derivatives/freesurfer/sub-ecog/surf"
    nearest = KDTree(formats.read_surface(surf / "lh.sphere.reg").coordinates).query(side.sphere.coordinates)[1]
    other_person = formats.read_vertex_values(real_data / "oracles/smoothing/lh.pial_lgi.fsaverage.mgh")

    index = local_gyrification(formats.read_surface(surf / "lh.pial"))[nearest]

    assert np.corrcoef(index[side.cortex], other_person[side.cortex])[0, 1] >= 0.7
    means = {side.region_names[region]: index[side.regions == region].mean() for region in set(side.regions) - {-1}}
    # The transverse temporal gyrus is buried in the same fissure, and FreeSurfer ranks it as high.
    assert set(sorted(means, key=means.get)[-2:]) == {"insula", "transversetemporal"}
