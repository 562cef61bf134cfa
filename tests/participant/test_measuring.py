"""``measure_reconstruction``: blank images, constant maps, T2w and FLAIR contrast, volumes and nilearn's images."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from nibabel import freesurfer
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from mssmplus_app.features import CONTRAST_MAPS, FAMILIES
from mssmplus_app.io import formats
from mssmplus_app.io.surface_maps import to_surface_image
from mssmplus_app.io.template import Hemisphere
from mssmplus_app.io.volumes import read_volumes
from mssmplus_app.measure.reconstruction import measure_reconstruction
from mssmplus_app.messages import InputError
from mssmplus_app.surface.sampling import vertex_normals


@pytest.fixture
def recon(study):
    return study.add("sub-01")


def measure(recon):
    return measure_reconstruction(recon, "fsaverage5")


def rewrite(source, target, change):
    image = nib.load(source)
    nib.MGHImage(change(np.asarray(image.dataobj)), image.affine).to_filename(target)


def test_it_gives_the_values_and_facts_of_the_feature_files(study, recon):
    assert study.run() == 0
    scan = measure_reconstruction(str(recon), space="fsaverage5")

    written = np.concatenate([nib.load(study.feature("sub-01", hemi=hemi)).agg_data()[3] for hemi in "LR"])
    assert_array_equal(scan.get_map("gwc_g40_w1000"), written)
    assert_array_equal(scan.to_surface_image("gwc_g40_w1000").data.parts["right"], written[10242:])
    assert scan.facts == {key: study.sidecar("sub-01")[key] for key in scan.facts}
    areas = np.concatenate([side.white.vertex_areas * side.cortex for side in scan.template])
    assert scan.facts["Means"]["thickness"] == pytest.approx(np.average(scan.get_map("thickness"), None, areas), 1e-4)
    assert scan.facts["VoxelSize"] == 1.25 and 2000 <= scan.volumes["hippocampus_mm3"] < 11000


def test_mistakes_are_named(recon):
    with pytest.raises(ValueError, match="space must be one of"):
        measure_reconstruction(recon, "fsLR")
    with pytest.raises(InputError, match="is not a folder"):
        measure(recon / "absent")
    with pytest.raises(ValueError, match="Its maps are gwc_g20_w500"):
        measure(recon).get_map("gwct2")
    (recon / "surf/rh.curv").unlink()
    with pytest.raises(InputError, match=r"rh\.curv is missing"):
        measure(recon)


def test_a_defaced_real_scan_keeps_sound_values_or_fails(real_data, fsaverage, tmp_path):
    real = real_data / "real/derivatives/freesurfer/sub-ecog"
    (tmp_path / "mri").mkdir()
    for part in ("surf", "label"):
        (tmp_path / part).symlink_to(real / part)
    whole = measure_reconstruction(real, fsaverage)
    front = 128 + max(native.white.coordinates[:, 1].max() for native in whole.natives)

    def defaced(millimetres):
        rewrite(real / "mri/orig.mgz", tmp_path / "mri/orig.mgz", lambda v: v * (np.arange(256) < front - millimetres))
        return measure_reconstruction(tmp_path, fsaverage)

    scan = defaced(12)
    before, after = (fsaverage.to_cortex(each.maps["gwc"].values()) for each in (whole, scan))
    changed = np.abs(after - before).max(axis=1) > 0.005
    assert scan.quality["Passed"] and "blank at" in scan.quality["Notes"][0] and not whole.quality["Notes"]
    assert 0.01 < changed.mean() < 0.04 and 0.01 < scan.quality["Figures"]["MissingShare"] < 0.04
    assert before.min() <= after.min() and after.max() <= before.max()
    assert_allclose(after[changed].mean(axis=0), before[changed].mean(axis=0), atol=0.03)
    assert "Large parts" in " ".join(defaced(25).quality["Reasons"])


@pytest.mark.parametrize("level", [0, 1, 60, 255])
def test_a_large_part_without_tissue_fails_whatever_its_value(recon, level):
    image = recon / "mri/orig.mgz"
    rewrite(image, image, lambda v: np.where(np.arange(v.shape[2]) < 0.75 * v.shape[2], v, np.uint8(level)))
    scan = measure(recon)
    assert "Large parts" in " ".join(scan.quality["Reasons"]) and scan.maps["gwc"]["L"].max() < 2.5


@pytest.mark.parametrize(("name", "value"), [("curv", 0), ("curv", 0.1), ("thickness", 2.5), ("sulc", 0)])
def test_a_constant_map_fails(recon, name, value):
    freesurfer.write_morph_data(recon / f"surf/rh.{name}", np.full(10242, value))
    quality = measure(recon).quality
    assert not quality["Passed"] and "same value everywhere" in " ".join(quality["Reasons"])


def test_an_absurd_thickness_is_replaced_and_counted(recon):
    thickness = freesurfer.read_morph_data(recon / "surf/lh.thickness")
    freesurfer.write_morph_data(recon / "surf/lh.thickness", np.where(np.arange(10242) % 50, thickness, 5000))
    scan = measure(recon)
    assert scan.get_map("thickness").max() <= 5
    assert scan.quality["Figures"]["MissingShare"] == pytest.approx(0.02 / 2, abs=0.002)


@pytest.mark.parametrize(("value", "note"), [(0, "was left out"), (2, "same value everywhere")])
def test_a_bad_optional_map_is_noted_and_costs_nothing_else(recon, value, note):
    freesurfer.write_morph_data(recon / "surf/lh.pial_lgi", np.full(10242, value))
    scan = measure(recon)
    assert scan.quality["Passed"] and note in scan.quality["Notes"][0] and ("lgi" in scan.maps) == bool(value)


@pytest.mark.parametrize("family", ["gwct2", "gwcflair"])
def test_inverted_contrast_is_exact_on_an_oblique_anisotropic_grid(recon, template, family):
    """Each hemisphere is a ball, and the image grows brighter outwards and along one direction."""
    shape, axes = (100, 70, 60), Rotation.from_euler("xyz", [20, -35, 50], degrees=True).as_matrix() * [-0.7, 1.1, 1.3]
    affine = nib.affines.from_matvec(axes, [4, -7, 11])
    to_surface = nib.MGHImage(np.zeros(shape, np.float32), affine).header.get_vox2ras_tkr()

    def intensity(points_mm):
        return 30 * np.linalg.norm(points_mm, axis=-1) - 300 + points_mm @ [2.0, -1, 1.5]

    voxels = intensity(nib.affines.apply_affine(to_surface, np.indices(shape).transpose(1, 2, 3, 0)))
    nib.MGHImage(voxels.astype(np.float32), affine).to_filename(recon / "mri" / FAMILIES[family].files[0])
    nib.MGHImage((1e3 - voxels).astype(np.float32), affine).to_filename(recon / "mri/orig.mgz")
    for hemi, side in zip(("lh", "rh"), template, strict=True):
        freesurfer.write_geometry(recon / f"surf/{hemi}.white", side.sphere.coordinates / 4, side.sphere.faces)

    scan = measure(recon)

    for side, native in zip(template, scan.natives, strict=True):
        outward, thickness = side.sphere.coordinates[side.cortex] / 100, native.thickness[side.cortex, None]
        for name, values in zip(FAMILIES[family].maps, scan.maps[family][side.hemi][side.cortex].T, strict=True):
            percent, micrometres = (int(part[1:]) for part in name.split("_")[1:])
            gray, white = (intensity(outward * (25 + mm)) for mm in (percent / 100 * thickness, -micrometres / 1000))
            assert_allclose(values, gray / white, rtol=1.5e-3)


BAD_IMAGES = {
    "not the brighter": lambda voxels: voxels,
    "not aligned": lambda voxels: np.roll(np.where(voxels > 0, 255 - voxels, 0), 6, axis=(0, 1, 2)),
    "blank": np.zeros_like,
    "damaged": None,
}


@pytest.mark.parametrize("reason", BAD_IMAGES)
def test_a_bad_t2w_image_costs_only_its_own_family(recon, reason):
    before, image = measure(recon), recon / "mri/orig.mgz"
    rewrite(image, recon / "mri/FLAIR.prenorm.mgz", lambda voxels: np.where(voxels > 0, 255 - voxels, 0))
    if BAD_IMAGES[reason]:
        rewrite(image, recon / "mri/T2.prenorm.mgz", BAD_IMAGES[reason])
    else:
        (recon / "mri/T2.prenorm.mgz").write_bytes(image.read_bytes()[:5000])

    scan = measure(recon)

    assert list(scan.maps) == [*before.maps, "gwcflair"]
    assert scan.quality | {"Notes": []} == before.quality
    assert scan.quality["Notes"][0].startswith("T2w contrast was left out") and reason in scan.quality["Notes"][0]
    assert_array_equal(scan.maps["gwc"]["L"], before.maps["gwc"]["L"])


def test_arrays_made_elsewhere_are_matched_by_name_or_else_by_order():
    t2, unnamed = FAMILIES["gwct2"], list("01234567")
    assert t2.match_arrays(t2.maps[::-1]) == list(t2.maps)
    assert t2.match_arrays(CONTRAST_MAPS[::-1]) == list(CONTRAST_MAPS)
    assert t2.match_arrays(unnamed) == unnamed and FAMILIES["thickness"].match_arrays(["0"]) == ["0"]
    assert t2.match_arrays(unnamed[1:]) is t2.match_arrays(FAMILIES["gwcflair"].maps) is None
    assert FAMILIES["gwc"].match_arrays(unnamed) is None


@pytest.mark.parametrize("name", ["fs5.3.0", "fs6.0", "fs7.4.1", "fs8.2.0", "fastsurfer"])
def test_volumes_equal_those_found_by_their_names(real_data, tmp_path, name):
    (tmp_path / "stats").mkdir()
    path = shutil.copyfile(next(real_data.glob(f"oracles/aseg-stats/{name}_*")), tmp_path / "stats/aseg.stats")
    lines = [line.split() for line in path.read_text().splitlines()]

    def total(*endings):
        return sum(float(words[3]) for words in lines if words[0].isdigit() and words[4].endswith(endings))

    expected = {
        "etiv_mm3": next((float(words[-2].strip(",")) for words in lines if words[3:4] == ["eTIV,"]), None),
        "hippocampus_mm3": total("Hippocampus"),
        "amygdala_mm3": total("Amygdala"),
        "ventricles_mm3": total("Lateral-Ventricle", "Inf-Lat-Vent"),
    }
    assert read_volumes(tmp_path) == pytest.approx(expected, abs=0.06) and expected["hippocampus_mm3"] > 4000


def test_a_volume_of_one_side_is_unknown(recon):
    path = recon / "stats/aseg.stats"
    path.write_bytes(path.read_bytes().split(b"Right-Inf-Lat-Vent")[0].replace(b"\n", b"\r\n") + b"Right\xff")
    assert [name for name, mm3 in read_volumes(recon).items() if mm3] == ["etiv_mm3", "ventricles_mm3"]


def test_maps_of_the_cortex_or_of_whole_meshes_become_nilearns_images(template, rng):
    cortex = rng.normal(size=(3, template.n_cortex))
    meshes = template.to_meshes(cortex.T)
    for values in (cortex, np.vstack([meshes["L"], meshes["R"]]).T):
        image = to_surface_image(values, template, "inflated")
        assert_array_equal(image.data.parts["right"], meshes["R"])
        assert_array_equal(image.mesh.parts["left"].coordinates, template.hemispheres[0].inflated.coordinates)
    with pytest.raises(ValueError, match="with a map in each row"):
        to_surface_image(cortex.T, template)


def test_a_template_without_an_inflated_surface_gets_one_like_freesurfers(template):
    side = template.hemispheres[0]
    computed = Hemisphere(side.space, side.hemi, side.files | {"inflated": template.folder / "absent"}).inflated
    freesurfers = formats.read_surface(side.files["inflated"])
    assert np.percentile(np.vecdot(vertex_normals(computed), vertex_normals(freesurfers)), 2) > 0.7
