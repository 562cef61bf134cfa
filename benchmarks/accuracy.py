"""Test AUROC of every model and recipe on simulated diseases, on fsaverage5. These are not figures about patients."""

import argparse
import json
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from simulated import Trial, demo_patches
from timing import markdown

from mssmplus_app.demo.simulation import DISEASES, Scenario
from mssmplus_app.models.recipes import PUBLISHED, Recipe

SEEDS = (1, 2, 3)  # recipes were chosen on seeds from 100 up
DEFAULT = Recipe()
PATH_ALONE = "linear path alone"
# For each part: the cohort sizes, the diseases, and each row's model and recipe.
PARTS = {
    "default": (
        (240, 1800),
        DISEASES,
        {
            "linear": ("linear", None),
            PATH_ALONE: ("sv-vit", replace(DEFAULT, epochs=0)),
            "sv-vit": ("sv-vit", None),
            "sv-vit-regional": ("sv-vit-regional", None),
        },
    ),
    "published": ((240, 1800), DISEASES, {"published recipe": ("sv-vit", PUBLISHED)}),
    "rivals": ((240,), ("focal",), {name: (name, None) for name in ("sit", "spiralnet", "splinecnn", "hgnn")}),
    "drawing": (  # which changes nothing below 257 supervertices a hemisphere
        (240,),
        DISEASES,
        {
            f"{model}, tokens_per_step = {count}": (model, replace(DEFAULT, tokens_per_step=count))
            for model in ("sv-vit", "sv-vit-regional")
            for count in (512, 0)
        },
    ),
    "additions": (
        (240,),
        DISEASES,
        {
            f"{key} = {value}".lower(): ("sv-vit", replace(DEFAULT, **{key: value}))
            for key, value in {
                "linear_path": False,
                "share_weights": False,
                "pool_weights": False,
                "balance_families": False,
                "tokens": "vertices",
                "attention_prior": False,
                "gain": True,
                "position_scale": 1.0,
                "learning_rate": 5e-5,
                "min_validation": 1,
            }.items()
        },
    ),
}


def measure(part: str, log: Path, seeds: list[int]) -> None:
    """Append each result to the log, and skip those that it holds: the published recipe takes hours."""
    (sizes, diseases, rows), patches = PARTS[part], demo_patches(1280 if part == "drawing" else None)
    for people, seed, disease in product(sizes, seeds, diseases):
        done = {(each["people"], each["seed"], each["disease"], each["row"]) for each in read(log)}
        pending = {row: how for row, how in rows.items() if (people, seed, disease, row) not in done}
        trial = Trial.of(Scenario(people=people, disease=disease, seed=seed, world=seed), patches) if pending else None
        for row, (model, recipe) in pending.items():
            started, fit = time.process_time(), trial.fit(model, recipe)
            if row == PATH_ALONE:
                fit[0].classifier.network = None
            result = {"people": people, "seed": seed, "disease": disease, "row": row, "auroc": trial.auroc(fit)}
            with log.open("a") as file:
                print(json.dumps(result | {"epochs": len(fit[2]), "seconds": time.process_time() - started}), file=file)


def read(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="file of results, made or continued")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.parts:
        measure(part, arguments.log, arguments.seeds)
    results = pd.DataFrame(read(arguments.log))
    for people, own in results.groupby("people"):
        table = own.pivot_table("auroc", "row", "disease", sort=False).map("{:.3f}".format, na_action="ignore")
        table["seconds"] = own.groupby("row")["seconds"].mean().round(1)
        print(f"{people} people, mean of {own['seed'].nunique()} seeds\n\n{markdown(table.fillna('').reset_index())}\n")


if __name__ == "__main__":
    main()
