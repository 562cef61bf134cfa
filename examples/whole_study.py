"""A whole study from Python: python whole_study.py BIDS_DIR OUTPUT_DIR RESULTS_DIR, after the participant level."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

import mssmplus_app as mp

bids_dir, output_dir, results = map(Path, sys.argv[1:])
cohort = mp.load_cohort(bids_dir, output_dir, features=["mssmplus", "thickness"])
question = mp.ask(cohort, groups=("AD", "CN"))
print(question.summary())

effect = mp.map_effect(question, permutations=999)
scores = mp.cross_validate(question)
regions = mp.tabulate_regions(question)
for result in (effect, scores, regions):
    result.save(results)
print(effect.clusters[["features", "hemi", "p_corrected", "area_mm2", "peak_region"]])
print(scores.metrics[["features", "model", "auroc", "auroc_low", "auroc_high"]])

# A saved model scores any cohort. These people trained it, so their scores say nothing about its accuracy.
predictions = mp.load_model(results / "models/mssmplus_sv-vit").predict(cohort)
print(predictions[["participant_id", "probability"]].head())

figure, (brain, box) = plt.subplots(1, 2, figsize=(11, 3.5), width_ratios=(3, 1), layout="constrained")
t = effect.get_map("t", features="thickness")
mp.plot_map(t, cohort, surface="inflated", threshold=2, title="Thickness in AD less CN, t", axes=brain)
regions.deviations.boxplot("thickness_L_entorhinal", by="diagnosis", ax=box, grid=False)
box.set(title="Left entorhinal thickness", xlabel="", ylabel="z-score against controls")
figure.suptitle("")
figure.savefig(results / "study.png", dpi=150)
