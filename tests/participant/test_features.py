"""What the participant level writes."""

import re
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from nibabel import freesurfer
from numpy.testing import assert_allclose, assert_array_equal

from mssmplus_app.cli import main
from mssmplus_app.features import CONTRAST_MAPS
from mssmplus_app.io import formats
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.surface.resampling import jacobian

ENDINGS = ("desc-gwc_morph", "thickness", "sulc", "curv", "desc-jacobian_morph", "desc-lgi_morph")


def test_a_real_brain_gives_the_known_medians(real_data, fsaverage, tmp_path):
    assert main([str(real_data / "real"), str(tmp_path), "participant"]) == 0

    left, anat = fsaverage.hemispheres[0], tmp_path / "sub-ecog/anat"
    arrays = [array for path in anat.glob("*hemi-L_space-fsaverage_*.gii") for array in nib.load(path).darrays]
    maps = {array.meta["Name"]: array.data[left.cortex] for array in arrays}
    assert set(maps) == {*CONTRAST_MAPS, "thickness", "sulc", "curv", "jacobian"}
    assert np.median(maps["gwc_g20_w500"]) == pytest.approx(0.857, abs=0.001)
    assert np.median(maps["gwc_g80_w1000"]) == pytest.approx(0.666, abs=0.001)
    assert np.median(maps["thickness"]) == pytest.approx(2.41, abs=0.005)
    assert np.corrcoef(maps["sulc"], left.sulc[left.cortex])[0, 1] == pytest.approx(0.85, abs=0.01)
    assert all(np.isfinite(array.data).all() and not array.data[~left.cortex].any() for array in arrays)
    assert read_record(anat / "sub-ecog_hemi-R_space-fsaverage_sulc.json")["Quality"]["Passed"]


def test_the_demos_maps_come_back_with_their_sidecars(study, demo):
    names, simulation = [f"sub-{number}" for number in range(4)], demo[1]
    for like, name in enumerate(names):
        study.add(name, like)

    assert study.run() == 0

    expected = {
        f"sub-2_hemi-{h}_space-fsaverage5_{e}{x}" for h in "LR" for e in ENDINGS for x in (".json", ".shape.gii")
    }
    assert {path.name for path in (study.output / "sub-2/anat").glob("*_hemi-*")} == expected
    for family, ending in (("thickness", "thickness"), ("lgi", "desc-lgi_morph"), ("jacobian", "desc-jacobian_morph")):
        read = [nib.load(study.feature("sub-2", f"{ending}.shape.gii", hemi)).agg_data() for hemi in "LR"]
        assert_allclose(simulation.template.to_cortex(read), simulation.maps(2)[family][:, 0], rtol=1e-6)
    assert all(study.sidecar(name)["Quality"]["Passed"] for name in names)
    sidecar = study.sidecar("sub-2")
    assert (sidecar["FormatVersion"], sidecar["FreeSurferVersion"], sidecar["Dataset"]) == (1, "7.4.1", "first")
    assert (sidecar["Settings"], sidecar["Template"]) == ({"Sampling": "trilinear"}, simulation.template.record)
    assert "sub-2/mri/orig.mgz" in sidecar["Sources"] and sidecar["Manufacturer"]
    holes = re.findall(r"(\d+), unitless", (study.subjects / "sub-2/stats/aseg.stats").read_text())
    assert sidecar["Quality"]["Figures"]["SurfaceHoles"] == int(holes[0]) + int(holes[1])
    assert study.sidecar("sub-2", "desc-lgi_morph")["Settings"] == {"Method": "FreeSurfer"}


def test_torch_is_never_imported(study):
    study.add("sub-01")
    code = "import sys; from mssmplus_app.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, *study.arguments()]).returncode == 0


def test_invalid_samples_are_counted_and_change_nothing_else(study, demo):
    study.add("sub-clean")
    recon, left = study.add("sub-holed"), demo[1].template.hemispheres[0]
    image = nib.load(recon / "mri/orig.mgz")
    white = formats.read_surface(recon / "surf/lh.white").coordinates
    centre, voxels = white[white[:, 0].argmin()], image.get_fdata(dtype=np.float32)
    i, j, k = nib.affines.apply_affine(np.linalg.inv(image.header.get_vox2ras_tkr()), centre).astype(int)
    voxels[max(i - 5, 0) : i + 5, j - 5 : j, k - 5 : k + 5], voxels[max(i - 5, 0) : i + 5, j : j + 5, k - 5 : k + 5] = (
        0,
        np.nan,
    )
    nib.MGHImage(voxels, image.affine).to_filename(recon / "mri/orig.mgz")

    assert study.run() == 0

    clean, holed = (np.array(nib.load(study.feature(name)).agg_data()) for name in ("sub-clean", "sub-holed"))
    far = np.linalg.norm(white - centre, axis=1) > 30
    assert (holed[:, left.cortex] > 0).all() and (holed != clean).any()
    assert_array_equal(holed[:, far], clean[:, far])
    shares = [study.sidecar(name)["Quality"]["Figures"]["InvalidShare"] for name in ("sub-clean", "sub-holed")]
    assert shares[0] < shares[1] < 0.02


def test_the_jacobian_is_computed_from_preaparc_or_white_and_lgi_is_optional(study, demo):
    left = demo[1].template.hemispheres[0]
    for name in ("sub-old", "sub-new"):
        recon = study.add(name)
        for path in (*recon.glob("surf/*jacobian*"), *recon.glob("surf/*lgi")):
            path.unlink()
    for hemi in ("lh", "rh"):
        shutil.copyfile(recon / f"surf/{hemi}.sphere.reg", recon / f"surf/{hemi}.white.preaparc")

    assert study.run() == 0

    old, new = (nib.load(study.feature(n, "desc-jacobian_morph.shape.gii")).agg_data() for n in ("sub-old", "sub-new"))
    assert_allclose(new[left.cortex], 1)
    assert_allclose(old[left.cortex], jacobian(left.white, left.sphere)[left.cortex], rtol=1e-3)
    assert not list(study.output.rglob("*lgi*"))


def test_computed_gyrification_replaces_freesurfers(study, monkeypatch):
    monkeypatch.setattr(
        "mssmplus_app.surface.gyrification.local_gyrification", lambda pial: np.full(pial.n_vertices, 2)
    )
    study.add("sub-01")
    assert study.run("--compute-lgi") == 0
    assert study.sidecar("sub-01", "desc-lgi_morph")["Settings"] == {"Method": "MSSM+"}
    assert set(nib.load(study.feature("sub-01", "desc-lgi_morph.shape.gii")).agg_data()) == {0, 2}


def change_image(recon, change):
    image = nib.load(recon / "mri/orig.mgz")
    nib.MGHImage(change(np.asarray(image.dataobj)), image.affine).to_filename(recon / "mri/orig.mgz")


def change_surface(path, change):
    coordinates, faces = freesurfer.read_geometry(path)
    freesurfer.write_geometry(path, change(coordinates), faces)


BREAKAGES = {
    "misses the gray/white boundary": lambda recon: change_image(recon, lambda v: np.roll(v, 5, axis=(0, 1, 2))),
    "inverted": lambda recon: change_image(recon, lambda voxels: np.where(voxels > 0, 255 - voxels, 0)),
    "leave the image": lambda recon: change_surface(recon / "surf/lh.white", lambda c: c - [60, 0, 0]),
    "Registration": lambda recon: change_surface(recon / "surf/rh.sphere.reg", lambda c: np.roll(c, 1, axis=1)),
    "not that of a human": lambda recon: freesurfer.write_morph_data(recon / "surf/lh.thickness", np.full(10242, 0.3)),
}


@pytest.mark.parametrize("reason", BREAKAGES)
def test_a_plainly_broken_reconstruction_is_written_but_fails_quality_control(study, capsys, reason):
    BREAKAGES[reason](study.add("sub-01"))

    assert study.run() == 0

    quality = study.sidecar("sub-01", "curv")["Quality"]
    assert not quality["Passed"] and reason in " ".join(quality["Reasons"])
    assert "sub-01 failed quality control" in capsys.readouterr().err
    assert reason in (study.output / "sub-01.html").read_text()


def test_a_blank_image_gives_no_features(study, capsys):
    change_image(study.add("sub-01"), np.zeros_like)
    assert study.run() == 1
    assert "orig.mgz gives no valid gray/white contrast" in capsys.readouterr().err
    assert not study.measured()


def test_the_report_holds_every_session_and_is_remade_when_missing(study):
    study.rename("<b>Study</b>")
    study.add("sub-01_ses-M12")
    study.add("sub-01_ses-M6", 1)
    assert study.run("--session-label", "M12") == study.run("--session-label", "M6") == 0
    report, written = study.output / "sub-01.html", study.feature("sub-01_ses-M6").stat().st_mtime_ns
    page = report.read_text()
    assert re.findall("<h2>(.*) on", page) == ["sub-01_ses-M6", "sub-01_ses-M12"]
    assert len(re.findall('<img src="data:image/jpeg', page)) == 2 * 7
    assert "<b>Study" not in page and "&lt;b&gt;Study" in page and "http:" not in page and "https:" not in page

    report.unlink()
    assert study.run() == 0
    assert report.read_text() == page and study.feature("sub-01_ses-M6").stat().st_mtime_ns == written
