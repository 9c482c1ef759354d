"""A classifier's figures, for each class against the rest.

The AUC is the Mann-Whitney statistic: each site ranks its cases against the pooled scores, which are counted
without labels, and only the sum of those ranks is opened. Labels are counted on wide bins alone.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from medquorum.collective.sites import Sites
from medquorum.methods.evaluation_bins import MOST_BINS, Scale, moments, once, run_of, runs, tally
from medquorum.methods.evaluation_figures import CalibrationPoint, Curves, Evaluation, OperatingPoint
from medquorum.methods.evaluation_pairs import (
    Flags,
    Ints,
    Z,
    below,
    case_pairs,
    concordance_interval,
    variance,
)
from medquorum.models.rows import Floats, Rows

THRESHOLD = 0.5


@dataclass(frozen=True)
class _Class:
    """One class against the rest: this site's rows, and the pooled counts that carry no labels."""

    name: str
    probability: Floats
    case: Flags
    cases: float
    scale: Scale
    cut: int
    """The step that the threshold splits in two, so that bins can end there. Past the end if there is none."""
    step: Ints
    counts: Floats
    starts: list[int]
    """Each bin's first step."""

    @property
    def others(self) -> float:
        return float(self.counts.sum()) - self.cases

    def labelled(self, patient: Ints) -> list[Floats]:
        """This site's counts by bin, and the sum of its cases' pooled ranks."""
        place = run_of(self.starts, len(self.counts))[self.step]
        patients = once(patient, self.case), once(patient, ~self.case)
        table = tally(place, len(self.starts), None, self.case, self.probability, *patients)
        return [table, below(self.counts)[self.step[self.case]].sum()]

    def auc(self, rank_sum: float) -> float:
        return (rank_sum - self.cases**2 / 2) / (self.cases * self.others)

    def influence(self, table: Floats, rank_sum: float) -> Floats:
        """DeLong's placements, with each bin's cases spread over its steps as the rank sum suggests."""
        place = run_of(self.starts, len(self.counts))
        cases = _spread_cases(self.counts, place, table[1], rank_sum)
        auc = self.auc(rank_sum)
        as_case = (below(self.counts - cases) / self.others - auc) / math.sqrt(
            self.cases * (self.cases - 1) or 1
        )
        as_other = (1 - below(cases) / self.cases - auc) / math.sqrt(self.others * (self.others - 1) or 1)
        return np.where(self.case, as_case[self.step], as_other[self.step])

    def curves(self, table: Floats, rank_sum: float, min_cell: int) -> Curves:
        """Bins are joined until each has `min_cell` cases and as many non-cases."""
        joined = runs(table[3:], min_cell)
        if len(joined) < 2:
            return Curves(self.name, [], [], self.auc(rank_sum), round(self.cases))
        rows, cases, expected = np.add.reduceat(table[:3], joined, axis=1).tolist()
        calibration = [
            CalibrationPoint(round(n), e / n, o / n) for n, o, e in zip(rows, cases, expected, strict=True)
        ]
        roc = []
        for at in range(len(joined) - 1, 0, -1):
            flagged, found, start = sum(rows[at:]), sum(cases[at:]), self.starts[joined[at]]
            edge = expit(self.scale.score(np.array(start - (start > self.cut + 1) + 0.0)))
            threshold = THRESHOLD if start == self.cut + 1 else float(edge)
            specificity = 1 - (flagged - found) / self.others
            roc.append(
                OperatingPoint(
                    threshold, flagged / sum(rows), found / self.cases, specificity, found / flagged
                )
            )
        return Curves(self.name, calibration, roc, self.auc(rank_sum), round(self.cases))


async def evaluate_classes(
    sites: Sites, probability: Floats, test: Rows, classes: list[str], min_cell: int
) -> Evaluation:
    truth = test.y[:, None] == np.arange(len(classes))
    chosen = probability.argmax(axis=1)[:, None] == np.arange(len(classes))
    clipped = np.clip(probability, 1e-300, 1 - 2**-53)
    logit = np.clip(np.log(clipped) - np.log1p(-clipped), -37, 37)
    first, two = once(test.patient), len(classes) == 2
    has = np.array([once(test.patient, column).sum() for column in truth.T])
    mixed = (has > 0) & (truth.sum(axis=0) < len(test))
    (
        (rows, patients),
        (cases, having, mixed_having, mixed_sites, called, called_patients),
        spread,
    ) = await sites.sum(
        [
            [len(test), first.sum()],
            [truth.sum(axis=0), has, has * mixed, mixed, chosen.sum(axis=0), chosen[first].sum(axis=0)],
            moments(logit),
        ],
        "held-out totals",
    )
    scored = [k for k in range(len(classes)) if having[k] >= min_cell]
    if len(scored) < 2:
        return too_few(patients, min_cell, "in each of two classes")
    notes = []
    if rare := [name for k, name in enumerate(classes) if k not in scored]:
        notes.append(
            f"Averages over classes leave out {', '.join(rare)}: fewer than {min_cell} held-out patients each."
        )
    scored = [1] if two else scored
    # Counting labels on each side of the threshold is a histogram of two bins, and keeps the same rule.
    decided = not two or bool(((called == 0) | (called_patients >= min_cell)).all())
    split = two and decided and called.all()

    scales = [Scale.of(spread[:, k], rows, patients, len(scored)) for k in scored]
    cuts = [int(scale.step(np.zeros(1))[0]) if split else scale.steps for scale in scales]
    steps = [scale.step(logit[:, k]) + split * chosen[:, k] for k, scale in zip(scored, scales, strict=True)]
    histograms = await sites.sum(
        [tally(step, scales[0].steps + split, None, first) for step in steps],
        "counts of held-out scores, without outcomes",
    )
    each = []
    for k, scale, cut, step, counts in zip(scored, scales, cuts, steps, histograms, strict=True):
        starts = _choose_bins(counts, scale, cut, cases[k], min_cell)
        each.append(
            _Class(classes[k], probability[:, k], truth[:, k], cases[k], scale, cut, step, counts[0], starts)
        )

    hits = truth & chosen
    rates = _rates(cases, called, scored, two) if decided else {}
    pairs = [case_pairs(one.probability, one.case) for one in each]
    # Within one site alone, the within-site AUC would be that site's own figure.
    compared = (mixed_sites >= min(2, len(sites.names))) & (mixed_having >= min_cell)
    within = bool(compared.all() if two else compared[scored].all())
    (brier, *rate_values), (concordant, comparable), *labelled = await sites.sum(
        [
            [
                np.square(probability - truth).sum() / rows / (2 if two else 1),
                *(hits.sum(axis=0) @ weights for weights in rates.values()),
            ],
            within * np.array([[p.concordant.sum() for p in pairs], [p.comparable.sum() for p in pairs]]),
            *(part for one in each for part in one.labelled(test.patient)),
        ],
        "held-out outcomes in wide bins, and sums of ranks",
    )
    found = list(zip(each, labelled[::2], map(float, labelled[1::2]), strict=True))
    metrics = {"auc": float(np.mean([one.auc(rank_sum) for one, _, rank_sum in found]))}
    influences = {"auc": np.mean([one.influence(*sums) for one, *sums in found], axis=0)}
    if within:
        by_class = concordant / comparable
        metrics["within_site_auc"] = by_class.mean()
        parts = zip(pairs, by_class, comparable, strict=True)
        influences["within_site_auc"] = np.mean([p.influence(c, n) for p, c, n in parts], axis=0)
    else:
        notes.append("There is no within-site AUC: too few sites hold out both cases and non-cases.")
    metrics |= dict(zip(rates, rate_values, strict=True))
    if rates:
        # A class's true negatives are its right calls, plus the rows that neither are it nor were called it.
        metrics["specificity"] += np.mean(((rows - cases - called) / (rows - cases))[scored])
    metrics["brier"] = brier
    if two and (expected := labelled[0][2].sum()) > 1e-9:
        metrics["observed_expected"] = cases[1] / expected

    # A share of rows that the model got right: which of this site's rows it is over, and how many in all.
    shares = {"accuracy": (np.ones(len(test), dtype=bool), rows)}
    if two:
        shares["sensitivity"], shares["specificity"] = (truth[:, 1], cases[1]), (truth[:, 0], cases[0])
        shares["precision"] = chosen[:, 1], called[1]
    shares = {name: share for name, share in shares.items() if name in metrics}
    for name, (among, total) in shares.items():
        influences[name] = among * (hits.any(axis=1) - metrics[name]) / total
    (variances,) = await sites.sum(
        [[variance(influence, test.patient) for influence in influences.values()]],
        "variances of the held-out figures",
    )
    intervals = {}
    for name, var in zip(influences, variances, strict=True):
        if name in shares:
            intervals[name] = _wilson(metrics[name], var, shares[name][1] * patients / rows)
        elif interval := concordance_interval(metrics[name], var):
            intervals[name] = interval

    curves = [one.curves(table, rank_sum, min_cell) for one, table, rank_sum in found]
    if two:
        notes += _threshold_notes(metrics, called[1], min_cell)
    return Evaluation(
        metrics,
        intervals,
        curves,
        round(rows),
        round(patients),
        round(cases[1]) if two else None,
        THRESHOLD if two else None,
        notes,
    )


def too_few(patients: float, min_cell: int, which: str = "in all") -> Evaluation:
    if not patients:
        return Evaluation(notes=["No patients were held out, so the model was not scored."])
    return Evaluation(
        notes=[
            f"Too few patients were held out to score the model: that needs {min_cell} {which}. "
            "Raise data.test_fraction, or add patients."
        ]
    )


def _choose_bins(counts: Floats, scale: Scale, cut: int, cases: float, min_cell: int) -> list[int]:
    """Bins of at least twice `min_cell` patients, wide enough to expect `min_cell` cases and non-cases.

    The threshold's two sides are binned apart, each of at least `min_cell` patients. Otherwise the
    sensitivity would split a bin.
    """
    rows, patients = counts
    steps = np.arange(len(rows))
    risk = expit(scale.score(steps - (steps > cut) + 0.5))
    expected = np.array([rows * risk, rows * (1 - risk)]) + 1e-12 * rows
    expected *= np.array([[cases], [rows.sum() - cases]]) / expected.sum(axis=1, keepdims=True)
    table = np.vstack([patients, expected])
    least = np.array([max(2 * min_cell, patients.sum() // MOST_BINS), min_cell, min_cell])
    starts = runs(table[:, : cut + 1], least) or [0]
    if cut + 1 < len(rows):
        starts += [cut + 1 + start for start in runs(table[:, cut + 1 :], least) or [0]]
    return starts


def _spread_cases(counts: Floats, place: Ints, cases: Floats, rank_sum: float) -> Floats:
    """The cases expected at each step: a logistic fit on bin and rank, whose statistics are those opened."""
    total = counts.sum()
    design = np.column_stack([np.eye(len(cases))[place], below(counts) / total])
    target, beta = np.append(cases, rank_sum / total), np.zeros(design.shape[1])
    ridge = 1e-7 * np.eye(len(beta))
    for _ in range(25):
        risk = expit(design @ beta)
        information = (design.T * (counts * risk * (1 - risk))) @ design + ridge
        beta += np.linalg.solve(information, target - (counts * risk) @ design - ridge @ beta)
    return np.asarray(counts * expit(design @ beta))


def _rates(cases: Floats, called: Floats, scored: list[int], two: bool) -> dict[str, Floats]:
    """Each figure as weights on the right calls by class, so that a macro average opens no class's count."""
    mean = np.isin(np.arange(len(cases)), scored) / len(scored)
    rates = {
        "accuracy": np.full(len(cases), 1 / cases.sum()),
        "sensitivity": mean / np.maximum(cases, 1),
        "specificity": mean / (cases.sum() - cases),
        "precision": mean / np.maximum(called, 1),
        "f1": 2 * mean / np.maximum(cases + called, 1),
    }
    if two and not called[1]:
        del rates["precision"]
    return rates


def _wilson(share: float, spread: float, patients: float) -> tuple[float, float]:
    """Wilson's interval, at the number of independent rows that would give this variance."""
    size = share * (1 - share) / spread if spread > 1e-18 else patients
    half = Z * math.sqrt(max(share * (1 - share), 0) * size + Z**2 / 4)
    centre = share * size + Z**2 / 2
    return (centre - half) / (size + Z**2), (centre + half) / (size + Z**2)


def _threshold_notes(metrics: dict[str, float], flagged: float, min_cell: int) -> list[str]:
    at = f"At a threshold of {THRESHOLD:.0%}"
    advice = "Judge the model by its AUC and calibration, and by what lower thresholds give."
    if "sensitivity" not in metrics:
        return [
            f"{at}, fewer than {min_cell} held-out patients fall on one side, so accuracy, sensitivity, "
            "specificity, precision and F1 are withheld. The AUC does not depend on a threshold."
        ]
    if not flagged:
        return [f"{at} the model flags nobody: precision is undefined, and accuracy says nothing. {advice}"]
    if metrics["sensitivity"] < 0.25:
        return [f"{at} the model misses most cases, so its accuracy says little. {advice}"]
    return []
