"""The screened first step of an exact fit, and what `on_flag` makes of a flagged site."""

import numpy as np

from medquorum.collective.options import AggregationOptions
from medquorum.collective.sites import Sites
from medquorum.data.schema import Schema
from medquorum.errors import Flagged
from medquorum.methods.exact_regression import Regression
from medquorum.models.association import association
from medquorum.models.rows import Rows
from medquorum.models.search import Mask


async def screen_sites(
    sites: Sites, regression: Regression, schema: Schema, aggregation: AggregationOptions, min_cell: int
) -> list[str]:
    """Stop at, leave out or keep each site whose outcome contradicts the others'. Returns notes."""
    if aggregation.screen == "none" or not schema.terms:
        return []
    rows = regression.standard_rows
    step = association(regression.family, rows, regression.outputs, regression.terms, min_cell)
    reasons = await sites.screen(step, "first step")
    if not reasons:
        return []
    findings = [f"The screen flagged {site}: {reason}." for site, reason in sorted(reasons.items())]
    if aggregation.on_flag == "stop":
        raise Flagged(
            f'{" ".join(findings)}\nCheck there whether "{schema.label}" is coded in reverse, and that the '
            'features mean the same. If the data are right, set aggregation.on_flag = "keep"; to fit without '
            'the site, "exclude".'
        )
    if aggregation.on_flag == "keep":
        return [f'{finding} It was kept, as on_flag = "keep" asks.' for finding in findings]
    sites.leave_out(reasons)
    return [f"{finding} It was left out, so the estimates describe the other sites." for finding in findings]


async def common_terms(sites: Sites, sides: list[Rows], schema: Schema, min_cell: int) -> list[Mask]:
    """For each set of rows, the terms that still reach `min_cell` patients, with and without, at `sites`."""
    counts = np.zeros((len(sides), 2, len(schema.terms)))
    for side, rows in enumerate(sides):
        for place, term in enumerate(schema.terms):
            raw = rows.x[:, place] * term.scale + term.centre
            for value in (0, 1):
                counts[side, value, place] = len(
                    np.unique(rows.patient[np.abs(raw - value) > 1e-9 * term.scale])
                )
    [totals] = await sites.sum([np.minimum(counts, min_cell)], "patients per term at the remaining sites")
    return list((totals >= min_cell).all(axis=1))
