from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.figure import Figure

from mssmplus_app.reports.brain import DIRECTIONS, BrainViews, colour_table
from mssmplus_app.reports.figures import plot_map
from mssmplus_app.reports.participant import TILE, draw_slices
from mssmplus_app.reports.wording import headline_score, number
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.sampling import Volume


def redness(image):
    pixels = np.asarray(image).astype(int)
    return pixels[..., 0] - pixels[..., 2]


def test_views_show_the_right_side_facing_the_right_way(template):
    views = BrainViews(template, 400)
    left, right = (side.pial.coordinates for side in template)
    nothing = np.full(len(left), np.nan)

    front_of_left = redness(views.draw({"L": left[:, 1] + 20, "R": nothing}, "bwr", -1, 1))
    assert not front_of_left[:, 200:].any()  # NaN is gray
    assert front_of_left[:, :40].min() == 0 == front_of_left[:, 60:140].max() == front_of_left[:, 160:200].min()
    assert front_of_left[:, :40].max() > 100 and front_of_left[:, 60:140].min() < -100

    outer_right = views.draw_labels({"L": 0 * left[:, 0], "R": right[:, 0] > 45}, np.array([[255, 0, 0]]))
    shares = [(view > 0).mean() for view in np.hsplit(redness(outer_right), 4)]
    assert shares[0] == shares[1] == 0 and shares[2] < 0.02 and shares[3] > 0.2


def test_slices_outline_the_surfaces_and_hide_the_rest_of_the_head(template):
    sphere = template.hemispheres[0].sphere
    white, pial = (Mesh(sphere.coordinates * scale, sphere.faces) for scale in (0.4, 0.5))
    affine = np.eye(4)
    affine[:3, 3] = -64
    voxels = np.full((128, 128, 128), 100, np.uint8)
    voxels[:64] = 200

    slices, outlines = draw_slices(Volume(voxels, affine), [white], [pial])
    gray, lines = (np.asarray(each)[:TILE, TILE : 2 * TILE] for each in (slices.resize(outlines.size, 0), outlines))

    radii = np.hypot(*(np.indices((TILE, TILE)) - TILE / 2))  # in the central cut
    white_radii, pial_radii = radii[lines == 1], radii[lines == 2]
    assert np.ptp(pial_radii) < 7 and abs(white_radii.mean() / pial_radii.mean() - 0.8) < 0.01
    assert not gray[radii > 1.12 * pial_radii.mean()].any()
    assert gray[radii < pial_radii.mean()].all()
    assert gray[TILE // 2, TILE // 3] > gray[TILE // 2, 2 * TILE // 3]  # left is on the left


@pytest.mark.parametrize("view", DIRECTIONS)
def test_plot_map_shows_the_side_that_is_asked_for(template, view):
    eye = np.array(DIRECTIONS[view][0]) * (-1, 1, 1)
    nearness = np.concatenate([side.pial.coordinates @ eye for side in template])
    right = template.to_cortex(np.split(nearness, 2))[template.spans["R"]]
    axes = Figure().add_subplot()
    assert plot_map(nearness - np.median(right), template, hemi="right", view=view, axes=axes) is axes
    colours = redness(axes.images[0].get_array())
    assert (colours > 0).sum() > 2 * (colours < 0).sum()


def test_plot_map_takes_any_form_of_a_map_and_hides_what_is_below_the_threshold(template):
    sides = {side.hemi: side.sulc for side in template}
    forms = sides, np.concatenate([*sides.values()]).tolist(), template.to_cortex(sides.values())
    pictures = [
        plot_map(form, SimpleNamespace(template=template), threshold=threshold, axes=Figure().add_subplot()).images[0]
        for form, threshold in (*((form, 0.5) for form in forms), (sides, 99))
    ]
    assert all(np.array_equal(each.get_array(), pictures[0].get_array()) for each in pictures[:3])
    assert redness(pictures[0].get_array()).any() and not redness(pictures[3].get_array()).any()


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"values": np.zeros(7)}, "20,484 vertices"),
        ({"surface": "flat"}, "surface must be one of 'pial'"),
        ({"hemi": "lh"}, "hemi must"),
        ({"view": ["lateral", "top"]}, "not 'top'"),
        ({"threshold": -1}, "threshold"),
        ({"vmin": 2, "vmax": 1}, "vmin"),
    ],
)
def test_plot_map_checks_its_arguments(template, wrong, words):
    with pytest.raises(ValueError, match=words):
        plot_map(**{"values": np.ones(template.n_cortex), "template": template, **wrong})


@pytest.mark.parametrize("name", ["RdBu", "RdBu_r", "PRGn"])
def test_our_palettes_are_matplotlibs(name):
    np.testing.assert_allclose(colour_table(name).astype(int), colour_table(colormaps[name]), atol=1)


def test_rounding_shows_neither_a_signed_zero_nor_a_perfect_score():
    assert [number(value, "+.3f") for value in (-1e-5, 1e-5, -0.002)] == ["0.000", "0.000", "-0.002"]
    assert [headline_score(value) for value in (0.742, 0.996, 1.0)] == ["0.74", "0.996", "1.00"]
