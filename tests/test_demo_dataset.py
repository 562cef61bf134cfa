import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mssmplus_app.app.arguments import parse
from mssmplus_app.demo.cli import main
from mssmplus_app.demo.dataset import write_dataset
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.io import formats
from mssmplus_app.io.files import read_json
from mssmplus_app.io.freesurfer import HEMISPHERES
from mssmplus_app.io.template import load_template
from mssmplus_app.measure.reconstruction import measure_reconstruction
from mssmplus_app.messages import Exit
from mssmplus_app.surface.sampling import Volume, sample_profiles

PLANTED = "derivatives/planted/hemi-{}_space-fsaverage5_desc-planted_morph.shape.gii"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, write_dataset(folder, Scenario(people=6))


@pytest.mark.parametrize("position", [0, 1], ids=["left", "right"])
def test_the_images_hold_the_simulated_contrast(demo, position):
    folder, simulation = demo
    side = simulation.template.hemispheres[position]
    hemi, measured, simulated = HEMISPHERES[side.hemi], [], []
    for person, label in enumerate(simulation.people.participant_id):
        recon = folder / "derivatives/freesurfer" / label
        image = nib.load(recon / "mri/orig.mgz")
        volume = Volume(image.get_fdata(dtype=np.float32), image.header.get_vox2ras_tkr())
        white = formats.read_surface(recon / f"surf/{hemi}.white")
        thickness = formats.read_vertex_values(recon / f"surf/{hemi}.thickness")
        measured.append(sample_profiles(volume, white, thickness).contrast[side.cortex])
        simulated.append(simulation.maps(person)["gwc"][simulation.template.spans[side.hemi]])

    # Partial volumes blur the samples nearest to each boundary, as in a real image.
    found, expected = (np.median(maps, axis=(0, 1)) for maps in (measured, simulated))
    assert_allclose(found[[3, 5]], expected[[3, 5]], atol=0.025)
    assert_allclose(1 - found, 1 - expected, rtol=0.3)
    individual = [(maps - np.mean(maps, axis=0)).mean(axis=2).ravel() for maps in (measured, simulated)]
    assert np.corrcoef(individual)[0, 1] > 0.75


def test_sidecars_name_the_vendors_and_a_file_shows_the_disease(demo):
    folder, simulation = demo
    for row in simulation.people.itertuples():
        sidecar = read_json(folder / f"{row.participant_id}/anat/{row.participant_id}_T1w.json")
        assert sidecar["Manufacturer"].lower().startswith(row.vendor.lower())
    planted = simulation.template.to_cortex(formats.read_vertex_values(folder / PLANTED.format(hemi)) for hemi in "LR")
    assert_array_equal(planted, simulation.planted)


@pytest.fixture(scope="module")
def with_visits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visits")
    options = "--people 2 --visits 2 --mci-share 0.5 --scanner-change 1 --images T2w FLAIR"
    assert main([str(folder), *options.split()]) == 0
    scenario = read_json(folder / "dataset_description.json")["GeneratedBy"][0]["Scenario"]
    return folder, Simulation(
        load_template("fsaverage5", folder / "derivatives/freesurfer/fsaverage5"), Scenario(**scenario)
    )


def test_visits_have_their_tables_scanners_volumes_and_further_images(with_visits):
    folder, simulation = with_visits
    visits = pd.read_csv(folder / "sub-001/sub-001_sessions.tsv", sep="\t", parse_dates=["acq_time"])
    assert visits.session_id.tolist() == ["ses-M000", "ses-M012"]
    assert visits.acq_time.diff()[1].days / 365.25 == pytest.approx(visits.age.diff()[1], abs=0.01)
    assert len({read_json(path)["Manufacturer"] for path in folder.glob("sub-001/*/anat/*T1w.json")}) == 2

    scan = measure_reconstruction(folder / "derivatives/freesurfer/sub-001_ses-M012", "fsaverage5")

    assert scan.quality["Passed"] and not scan.quality["Notes"]
    assert scan.volumes == pytest.approx(simulation.truth.filter(like="_mm3").iloc[1].to_dict(), abs=0.3)
    for family in ("gwct2", "gwcflair"):
        measured, simulated = simulation.template.to_cortex(scan.maps[family].values()), simulation.maps(1)[family]
        assert np.median(measured[:, 3]) == pytest.approx(np.median(simulated[:, 3]), abs=0.04)


@pytest.mark.parametrize("dataset", ["demo", "with_visits"])
def test_the_bids_validator_accepts_it(dataset, request):
    validator = shutil.which("bids-validator-deno", path=Path(sys.executable).parent)
    if not validator:
        pytest.skip("bids-validator-deno is not installed")
    result = subprocess.run([validator, request.getfixturevalue(dataset)[0]], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_second_run_replaces_only_its_own_people_and_prints_valid_commands(demo, tmp_path, capsys):
    folder = shutil.copytree(demo[0], tmp_path / "my demo")
    (folder / "sub-mine").mkdir()

    assert main([str(folder), "--people", "2", "--effect", "0"]) == 0

    assert sorted(path.name for path in folder.glob("sub-*")) == ["sub-001", "sub-002", "sub-mine"]
    assert not formats.read_vertex_values(folder / PLANTED.format("L")).any()
    participant, group = (parse(shlex.split(line)[1:]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert (participant.level, participant.space, group.level) == ("participant", "fsaverage5", "group")
    assert group.output_dir == folder / "derivatives/mssmplus"


@pytest.mark.parametrize("content", ['{"Name": "Real data"}', "[]", "not JSON"])
def test_a_folder_of_someone_else_is_left_alone(tmp_path, capsys, content):
    (tmp_path / "dataset_description.json").write_text(content)

    assert main([str(tmp_path)]) == Exit.USAGE

    assert "did not make it" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]
