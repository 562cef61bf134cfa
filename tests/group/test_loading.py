"""``load_cohort`` and the ``Cohort`` that it returns, on feature files."""

import json
import os
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import mssmplus_app as mp
from mssmplus_app.io.formats import write_maps

ASEG = """# Measure EstimatedTotalIntraCranialVol, eTIV, Estimated Total Intracranial Volume, 1600000.0, mm^3
 1  17  4000  4100.0  Left-Hippocampus
 2  53  4000  3900.0  Right-Hippocampus
"""


@pytest.fixture(scope="module")
def original(make_lab):
    return make_lab(["thickness", "sulc"], people=20)


@pytest.fixture
def lab(original, tmp_path):
    shutil.copytree(original.bids.parent, tmp_path / "lab", symlinks=True)
    return type(original)(original.simulation, tmp_path / "lab/bids", tmp_path / "lab/output")


def load(lab, **options):
    return mp.load_cohort(lab.bids, lab.output, "thickness+sulc", nprocs=1, **options)


def reasons(question):
    return question.table.set_index("participant_id")["reason"].dropna().to_dict()


def test_scans_have_every_column_and_the_others_have_a_reason(lab, caplog):
    lab.write_people(lab.simulation.scans.assign(weight=[*range(60, 79), "heavy"]))
    lab.file("003", "sulc").unlink()
    cohort = load(lab)

    assert cohort.excluded.to_numpy().tolist() == [["sub-003", "n/a", "no sulc files"]]
    assert cohort.scans["MMSE"].tolist() == lab.simulation.scans["MMSE"].drop(2).tolist()
    assert cohort.scans["weight"].count() == 18 and "line 21: weight is 'heavy'" in caplog.text
    assert repr(cohort).startswith("<Cohort: 19 scans of 19 people")
    assert len(mp.ask(cohort).people) == 19
    with pytest.raises(mp.InputError, match="line 21: weight is 'heavy'"):
        mp.ask(cohort, outcome="weight")


def test_questions_follow_what_a_user_does_to_the_scans(lab):
    cohort = load(lab)
    cohort.scans["impairment"] = 30 - cohort.scans["MMSE"]
    cohort.scans.loc[0, "age"] = 50
    cohort.scans = cohort.scans.drop(1).iloc[::-1]

    question = mp.ask(cohort, outcome="impairment")

    assert question.people["label"].tolist() == (30 - lab.simulation.scans["MMSE"].drop(1)).tolist()
    assert question.people["age"][0] == 50 and reasons(question) == {"sub-002": "dropped from Cohort.scans"}


def test_tables_are_read_once(lab):
    cohort = load(lab)
    mp.ask(cohort)
    (lab.bids / "participants.tsv").unlink()
    assert mp.ask(cohort, outcome="MMSE").people["label"].tolist() == lab.simulation.scans["MMSE"].tolist()


def test_a_map_equals_its_files(lab, template):
    lab.file("002").write_text("damaged")
    cohort = load(lab)
    thickness = cohort.get_map("thickness")

    for row, subject in {0: "001", 19: "020"}.items():
        stored = np.concatenate([nib.load(lab.file(subject, hemi=hemi)).agg_data() for hemi in "LR"])
        np.testing.assert_array_equal(thickness[row], stored)
    assert np.isnan(thickness[1]).all()
    with pytest.raises(mp.InputError, match=r"There is no map 'thick'\. This cohort has: thickness, sulc"):
        cohort.get_map("thick")

    areas = template.to_cortex(side.areas_mm2 for side in template)
    mean = np.average(template.to_cortex(np.split(thickness[0], 2)), weights=areas)
    assert mp.ask(cohort, outcome="mean_thickness").people["label"][0] == pytest.approx(mean, abs=1e-5)


def test_damaged_constant_and_copied_files_are_named_without_a_path(lab):
    people = lab.simulation.scans.assign(diagnosis=["AD", "CN"] * 10)
    lab.write_people(people)
    lab.file("001").write_text("damaged")
    write_maps(lab.file("002", "sulc"), "L", {"sulc": np.zeros(10242, np.float32)})
    write_maps(lab.file("003"), "L", {"thickness": np.full(10242, 2.5, np.float32)})
    for source, copy in ("004", "006"), ("007", "008"):
        for ending, hemi in [(ending, hemi) for ending in ("thickness", "sulc") for hemi in "LR"]:
            shutil.copy(lab.file(source, ending, hemi), lab.file(copy, ending, hemi))

    found = reasons(mp.ask(load(lab), covariates=()).read())

    assert list(found) == [f"sub-00{number}" for number in (1, 2, 3, 6, 7, 8)]
    assert "is damaged" in found["sub-001"] and str(lab.output.parent) not in str(found)
    assert "same sulc everywhere, 0" in found["sub-002"] and "same thickness everywhere, 2.5" in found["sub-003"]
    assert found["sub-006"].startswith("duplicate of sub-004")
    assert "different diagnoses, sub-007 (AD), sub-008 (CN)" in found["sub-007"] == found["sub-008"]


def test_the_store_goes_by_content(lab, tmp_path):
    def pages(study):
        question = mp.ask(load(study)).read()
        return question.people["checksum"].tolist(), {path.name for path in (study.output / "work/store").iterdir()}

    before = pages(lab)
    shutil.copytree(lab.bids.parent, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    copy = type(lab)(lab.simulation, tmp_path / "copy/bids", tmp_path / "copy/output")
    assert pages(copy) == before

    status = copy.file("001").stat()
    shutil.copy(copy.file("002"), copy.file("001"))
    os.utime(copy.file("001"), ns=(status.st_atime_ns, status.st_mtime_ns))
    checksums, _ = pages(copy)
    assert checksums[0] != before[0][0] and checksums[1:] == before[0][1:]


def test_older_features_gain_facts_from_a_folder_of_reconstructions(lab, template, tmp_path):
    subjects = tmp_path / "subjects"
    stamps = {"00_1": "freesurfer-linux-centos7_x86_64-7.4.1-20230613-7eb8460"}
    stamps["00-2"] = "freesurfer-x86_64-redhat-linux-gnu-stable5-20130513"
    for name, stamp in stamps.items():
        for path, text in {
            "scripts/build-stamp.txt": stamp,
            "stats/aseg.stats": ASEG,
            "surf/lh.white": "x",
            "mri/orig.mgz": "x",
        }.items():
            (subjects / name / path).parent.mkdir(parents=True)
            (subjects / name / path).write_text(text)
    (subjects / template.space).symlink_to(template.folder)
    sidecar = lab.file("002").with_name(lab.file("002").name.replace(".shape.gii", ".json"))
    sidecar.write_text(json.dumps({"FormatVersion": 1, "FreeSurferVersion": None}))
    pd.DataFrame({"ID": list(stamps), "Group": ["AD", "CN"]}).to_excel(tmp_path / "people.xlsx", index=False)

    cohort = mp.load_cohort(subjects, lab.output, "thickness", phenotype=tmp_path / "people.xlsx")

    facts = cohort.scans[["diagnosis", "software", "hippocampus"]][:2].to_numpy().tolist()
    assert facts == [["AD", "FreeSurfer 7", 0.005], ["CN", "FreeSurfer 5", 0.005]]
    with pytest.raises(mp.InputError, match=r"scale sulcal depth differently.*version 5 or earlier: 1 \(sub-002\)"):
        mp.ask(cohort)
