"""How close the federated AUC and its standard error come to those of the pooled predictions.

Run from the repository's root: python -m benchmarks.evaluation
"""

import time

import numpy as np
from sklearn.metrics import roc_auc_score

from tests.methods.held_out import cohort, delong, pooled, scored, standard_error

SEEDS = range(1000, 1040)
CASES = {
    "40 patients": {"size": 40},
    "230 patients": {"size": 230, "strength": 2},
    "230 patients, nearly separated": {"size": 230, "strength": 10},
    "230 patients, 8 distinct scores": {"size": 230, "coarse": True},
    "3,000 patients": {"size": 3000},
    "3,000 patients, rare outcome": {"size": 3000, "shift": -5},
    "600 patients, 5 classes": {"size": 600, "classes": 5},
}


def main():
    print("| Held-out set | AUC error, mean | largest | Standard error / DeLong's, median | range |")
    print("|---|--:|--:|--:|--:|")
    for name, options in CASES.items():
        errors, ratios = [], []
        for seed in SEEDS:
            fitted, tests = cohort("classes", seed=seed, **options)
            (found, _), (y, probability) = scored(fitted, tests), pooled(fitted, tests)
            exact = roc_auc_score(np.eye(probability.shape[1])[y.astype(int)], probability)
            errors.append(abs(found.metrics["auc"] - exact))
            ratios.append(standard_error(found) / delong(y, probability))
        print(
            f"| {name} | {np.mean(errors):.5f} | {max(errors):.5f} "
            f"| {np.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    print("\n| Outcome | CPU seconds for 100,000 rows | for 1,000,000 |\n|---|--:|--:|")
    for outcome in ("classes", "count", "event"):
        seconds = []
        for size in (100_000, 1_000_000):
            inputs, start = cohort(outcome, size), time.process_time()
            scored(*inputs)
            seconds.append(f"{time.process_time() - start:.2f}")
        print(f"| {outcome} | {' | '.join(seconds)} |")


if __name__ == "__main__":
    main()
