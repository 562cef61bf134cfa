"""docs/adni.md, run on simulated people whose folders and table are laid out like ADNI's."""

from pathlib import Path

import numpy as np
import pandas as pd
from test_manual import DOCS, blocks, run_commands

from mssmplus_app.demo.feature_files import write_scan
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.io.scans import Scan


def write_adni(simulation):
    """Only the first two visits have a scan. Returns the truth about every visit."""
    truth = simulation.scans.join(simulation.truth[["years", "hippocampus_mm3", "etiv_mm3"]])
    truth["RID"] = 9000 + truth["participant_id"].str[4:].astype(int)
    truth["month"], first = truth["session_id"].str[5:].astype(int), truth.groupby("RID").transform("first")
    truth["PTID"] = "0" + truth["site"].str[-2:] + "_S_" + truth["RID"].astype(str)
    truth["participant_id"] = "sub-ADNI" + truth["PTID"].str.replace("_", "")
    table = truth[["RID", "PTID", "MMSE"]].assign(
        VISCODE=truth["month"].map(lambda month: f"m{month:02}" if month else "bl"),
        SITE=truth["site"].str[-2:].astype(int),
        EXAMDATE=truth["acq_time"].str[:10],
        DX_bl=first["diagnosis"].replace("MCI", "LMCI"),
        AGE=first["age"],
        PTGENDER=truth["sex"].map({"F": "Female", "M": "Male"}),
        Hippocampus=truth["hippocampus_mm3"].round().mask(truth["RID"] % 25 == 0),
        ICV=truth["etiv_mm3"].round(),
        DX=truth["diagnosis"].replace("AD", "Dementia"),
        Years_bl=truth["years"],
    )
    table.sample(frac=1, random_state=0).to_csv("ADNIMERGE.csv", index=False)
    Path("adni/derivatives/freesurfer").mkdir(parents=True)
    Path("adni/derivatives/freesurfer/fsaverage5").symlink_to(simulation.template.folder)
    for row, visit in truth[truth.groupby("RID").cumcount() < 2].iterrows():
        scan = Scan(visit["participant_id"][4:], visit["session_id"][4:])
        write_scan(scan, simulation.maps(row, ["thickness"]), simulation.template, Path("out"))
    return truth.set_index(["participant_id", "session_id"])


def test_an_adni_study(template, tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    truth = write_adni(Simulation(template, Scenario(people=90, mci_share=0.45, visits=5, effect=3, converters=0.5)))
    page = (DOCS / "adni.md").read_text()

    run_commands(page, "--features", "thickness", "--models", "linear", "--permutations", "99")
    exec(blocks(page, "python")[0], {})

    assert {path.name for path in Path("out/group").glob("[!.]*")} == {
        "ADvsCN",
        "CN-MCI-AD",
        "MCItoAD3y",
        "ADvsCN_change",
    }
    cohort = pd.read_csv("out/group/ADvsCN/cohort.tsv", sep="\t", index_col=["participant_id", "session_id"])
    assert cohort[["diagnosis", "sex"]].equals(truth.loc[cohort.index, ["diagnosis", "sex"]])
    np.testing.assert_allclose(cohort["age"], truth.loc[cohort.index, "age"], atol=0.11)
    metrics = pd.read_csv("out/group/ADvsCN/classification/metrics.tsv", sep="\t", index_col="model")
    assert metrics.loc[["linear", "baseline"], "auroc"].min() > 0.8
    assert Path("thickness.png").stat().st_size > 20_000
