"""One regression on one set of rows: its likelihood at this site, and its fit over all sites."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from medquorum.methods.newton import Pool, fit_by_newton
from medquorum.models.design import Design
from medquorum.models.families import COX, FAMILIES, MAX_LOG_RATE, POISSON, Family
from medquorum.models.fitted import Fitted
from medquorum.models.likelihoods import (
    Likelihood,
    Profiled,
    Shared,
    first_radius,
    likelihood_of,
    penalised,
)
from medquorum.models.options import ModelOptions
from medquorum.models.rows import Floats, Rows
from medquorum.models.search import MAX_STEPS, Derivatives, Mask, Search

ALONE_TOLERANCE = 0.5
"""A last step of under a standard error leaves far less than one to go, which no held-out score can see."""


@dataclass(frozen=True)
class Solution:
    beta: Floats
    """A row per output: the intercept for prediction, then the terms."""
    search: Search


@dataclass(frozen=True)
class Regression:
    model: ModelOptions
    rows: Rows
    outputs: int
    terms: Mask
    """Those that the fit may use."""
    centre: float = 0.0
    scale: float = 1.0
    """A linear model is fitted to (y - centre) / scale, so that tolerances hold in any unit."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.model.name]

    @property
    def by_site(self) -> bool:
        return self.model.site_effects == "fixed" or self.family is COX

    @property
    def intercepts(self) -> Mask:
        return np.tile(np.r_[True, np.zeros_like(self.terms)], self.outputs)

    @property
    def standard_rows(self) -> Rows:
        return replace(self.rows, y=(self.rows.y - self.centre) / self.scale)

    @cached_property
    def likelihood(self) -> Likelihood:
        return likelihood_of(self.family, self.standard_rows, self.outputs, self.terms, by_site=self.by_site)

    def derivatives(self, beta: Floats) -> Derivatives:
        at = self.likelihood.derivatives(beta)
        if not self.model.l2:
            return at
        # Each site bears its own rows' share of the penalty, so none needs the pooled count.
        return penalised(at, beta, np.where(self.intercepts, 0.0, self.model.l2 * len(self.rows)))

    async def fit(self, sites: Pool, start: Floats, tolerance: float, what: str) -> Solution:
        search = Search(start.ravel(), tolerance=tolerance, radius=first_radius(self.family))
        await fit_by_newton(sites, self.derivatives, search, what, is_round=True)
        beta = search.beta.reshape(start.shape).copy()
        if isinstance(self.likelihood, Profiled):
            beta[:, 0] = await self._common_intercept(sites, beta, start[:, 0], tolerance, what)
        return Solution(beta, search)

    def fit_alone(self, start: Floats) -> Fitted:
        """This site's own model. A unit normal prior keeps it finite, however few the rows."""
        model = ModelOptions(self.model.name, max(self.model.l2, 1 / len(self.rows)), "none")
        alone = replace(self, model=model)
        search = Search(start.ravel(), tolerance=ALONE_TOLERANCE, radius=first_radius(self.family))
        while not search.done:
            search.beta = search.propose(alone.derivatives(search.beta))
        return self.fitted(search.beta.reshape(start.shape))

    def fitted(self, beta: Floats) -> Fitted:
        return Fitted.of(self.model.name, [(beta[:, 1:] * self.scale, beta[:, 0] * self.scale + self.centre)])

    async def _common_intercept(
        self, sites: Pool, beta: Floats, start: Floats, tolerance: float, what: str
    ) -> Floats:
        """The intercept with which the pooled predictions add up to the pooled outcomes."""
        rows = self.standard_rows
        intercept = Shared(self.family, rows, Design.ones(len(rows)), rows.x @ beta[:, 1:].T)
        if self.family is POISSON:
            return await _common_log_rate(sites, rows, intercept.offset, f"{what}, common intercept")
        # The last step squares the error, and no standard error rests on the point before it.
        search = Search(
            start, tolerance=tolerance**0.5, radius=first_radius(self.family), free=np.ones(len(start), bool)
        )
        await fit_by_newton(sites, intercept.derivatives, search, f"{what}, common intercept", is_round=False)
        return search.beta


async def _common_log_rate(sites: Pool, rows: Rows, scores: Floats, topic: str) -> Floats:
    """Poisson's intercept has a closed form. It is repeated only if the rates were too extreme to sum."""
    intercept = np.zeros(1)
    for _ in range(MAX_STEPS):
        totals = await sites.sum(
            [rows.y.sum(), POISSON.predict(scores + intercept).sum()], f"{topic}: totals"
        )
        observed, expected = np.log(np.maximum(totals, 1e-25))
        intercept += observed - expected
        if abs(expected) < MAX_LOG_RATE - 10:
            break
    return await sites.agree(intercept, topic)
