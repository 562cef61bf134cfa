"""The TemplateFlow fallback, against TemplateFlow's own index of files and without a network."""

import nibabel as nib
import numpy as np
import pytest

from mssmplus_app.features import SPACES
from mssmplus_app.io.template import find_template, load_template
from mssmplus_app.messages import Exit, InputError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The package unpacks its index as empty files, and would download those that it is asked for."""
    home = tmp_path_factory.mktemp("templateflow") / "home"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEMPLATEFLOW_HOME", str(home))
        patch.delenv("FREESURFER_HOME", raising=False)
        patch.setattr("requests.Session.send", offline)
        from templateflow import api

        assert api.ls("fsaverage")[0].is_relative_to(home)
        yield home / "tpl-fsaverage"
    load_template.cache_clear()


def offline(*_, **__):
    raise ConnectionError


def fill(folder, content):
    load_template.cache_clear()
    for path in folder.glob("*.gii"):
        path.write_bytes(content)


def test_an_empty_cache_without_a_network_gives_the_remedy(folder):
    fill(folder, b"")
    with pytest.raises(InputError, match="--fs-subjects-dir") as caught:
        find_template("fsaverage", [])
    assert caught.value.status == Exit.MISSING_INPUT


@pytest.mark.parametrize(("space", "density"), list(zip(SPACES, ("164k", "41k", "10k"), strict=True)))
def test_each_query_finds_its_one_file(folder, space, density):
    fill(folder, b"fetched")
    atlas = f"atlas-Desikan2006_seg-aparc{'_desc-curated' * (density == '164k')}_dseg.label"
    for side in find_template(space, []):
        endings = [
            path.name.removeprefix(f"tpl-fsaverage_hemi-{side.hemi}_den-{density}_") for path in side.files.values()
        ]
        assert endings == [f"{name}.gii" for name in ("white.surf", "pial.surf", "sphere.surf", "sulc.shape", atlas)]


def test_its_gifti_files_give_the_template_that_freesurfers_do(folder, template):
    fill(folder, b"fetched")
    for ours, theirs in zip(template, find_template("fsaverage5", []), strict=True):
        for name in ("white", "pial", "sphere"):
            mesh = getattr(ours, name)
            save(theirs.files[name], POINTSET=mesh.coordinates.astype("f4"), TRIANGLE=mesh.faces.astype("i4"))
        save(theirs.files["sulc"], SHAPE=ours.sulc)
        save(theirs.files["parcellation"], ours.region_names, LABEL=ours.regions.clip(0).astype("i4"))

        np.testing.assert_array_equal(theirs.regions, ours.regions)
        np.testing.assert_array_equal(theirs.sulc, ours.sulc)
        np.testing.assert_allclose(theirs.sphere.coordinates, ours.sphere.coordinates)
        np.testing.assert_allclose(theirs.areas_mm2, ours.areas_mm2)
    assert find_template("fsaverage5", []).record == template.record | {"Source": "TemplateFlow"}


def save(path, labels=(), **arrays):
    image = nib.GiftiImage(
        darrays=[nib.gifti.GiftiDataArray(data, f"NIFTI_INTENT_{kind}") for kind, data in arrays.items()]
    )
    for key, name in enumerate(labels):
        image.labeltable.labels.append(label := nib.gifti.GiftiLabel(key))
        label.label = name
    image.to_filename(path)
