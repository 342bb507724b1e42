"""Shrinkage on the rows themselves, for wide or sparse data and for GLMs."""

from typing import Any, NamedTuple

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.families import Binomial
from betahat.numerics.links import LINKS
from betahat.numerics.samples import Table, as_array
from betahat.numerics.shrinkage import Quadratic, Shrinkage

# A penalty that holds every penalised coefficient at zero.
ENORMOUS = 1e100
# Past this many columns in play, their products are not formed.
LARGEST_WORKING_SET = 3000
_MOST_ITERATIONS = 200


def _excess(gradient: Floats, b: Floats, penalty: Any, columns: Floats) -> Floats:
    """By how much each optimality condition is broken, in units of its tolerance."""
    l1, l2, bounded, slack = columns
    at_zero = np.where(bounded, gradient, np.abs(gradient)) - penalty * l1
    elsewhere = np.abs(gradient - penalty * (l2 * b + l1 * np.sign(b)))
    return np.where(b == 0, at_zero, elsewhere) / slack


class _Point(NamedTuple):
    intercept: float
    b: Floats
    deviance: float
    # Minus the gradient in each row's predictor, and the curvature there.
    scores: Floats
    curvatures: Floats


class WorkingSet:
    """Proximal Newton steps on the columns in play, whose Hessian is kept while it serves.

    Columns come into play by the strong rule (Tibshirani et al., 2012), or by breaking their
    optimality conditions in a scan of them all.
    """

    def __init__(self, table: Table, shrinkage: Shrinkage, tolerance: float) -> None:
        self.table, self.loss, self.converged = table, shrinkage.loss, True
        self.offset = shrinkage.convert_offset(table)
        mean = float(table.response_means[0]) * table.centred
        if self.loss is not None and table.centred:
            if isinstance(self.loss.family, Binomial):
                mean = min(mean, 1 - 1e-9)
            mean = mean if self.loss.link == "identity" else max(mean, 1e-300)
            mean = float(LINKS[self.loss.link].of_mean(np.array(mean))) - self.offset @ table.shares
        self.chosen: Ints = np.zeros(0, np.int64)
        self.x, room = table.x[:0], min(len(table.shift), LARGEST_WORKING_SET)
        self.point = self.at(mean, np.zeros(0))
        residuals = self.point.scores / np.where(table.shares > 0, table.shares, 1)
        self.slack = tolerance * (float(np.sqrt(residuals**2 @ table.shares)) or 1.0)
        self.columns, self.gradient = (
            shrinkage.per_column(table, self.slack),
            table.x @ self.point.scores,
        )
        self.gram, self.quadratic = np.empty((room, room)), Quadratic(room)
        self.store = np.empty((room, len(table.shares))) if table.is_dense else None
        self.refresh()
        everything = (
            table.is_dense and 8 * len(table.shift) <= table.rows and room == len(table.shift)
        )
        if everything:
            self.store = None
        self.extend(np.flatnonzero(everything | (self.columns[0] == 0)))

    def at(self, intercept: float, b: Floats) -> _Point:
        table, eta = self.table, b @ self.x + intercept
        if self.loss is None:
            residuals = table.y[0] - eta
            return _Point(
                intercept,
                b,
                float(residuals**2 @ table.shares),
                residuals * table.shares,
                table.shares,
            )
        losses, scores, curvatures = self.loss.at(table.y[0], (eta + self.offset)[None], "observed")
        assert curvatures is not None
        used = table.shares > 0
        deviance = np.where(used, losses, 0) @ table.shares
        scores, curvatures = np.where(used, [scores[0], curvatures[0]], 0) * table.shares
        return _Point(intercept, b, float(deviance), scores, curvatures)

    def refresh(self) -> None:
        self.curvatures, self.centres = self.point.curvatures + 1e-300, np.zeros(0)
        self.quadratic.state[0] = 0
        self._grow_gram(0)

    def _grow_gram(self, first: int) -> None:
        if (size := len(self.chosen)) > len(self.gram) or size == first:
            return
        new, total = self.x[first:] if first else self.x, self.curvatures.sum()
        centres = new @ self.curvatures / total * self.table.centred
        self.centres = np.append(self.centres, centres)
        if first:
            products = as_array((new * self.curvatures) @ self.x.T)
        else:
            rooted = new * np.sqrt(self.curvatures)
            products = as_array(rooted @ rooted.T)
        products -= np.outer(total * centres, self.centres)
        self.gram[first:size, :size], self.gram[:size, first:size] = products, products.T

    def extend(self, new: Ints) -> None:
        first, self.chosen = len(self.chosen), np.append(self.chosen, new)
        size = len(self.chosen)
        if self.store is not None and size <= len(self.store):
            self.store[first:size] = self.table.x[new]
            self.x = self.store[:size]
        elif len(new):
            whole = not first and size == len(self.table.shift)
            self.x = self.table.x if whole else self.table.x[self.chosen]
        self.point = self.point._replace(b=np.append(self.point.b, np.zeros(len(new))))
        self._grow_gram(first)

    def admit(self, gradients: Floats, penalties: Floats, leeway: float = 1.0) -> int:
        """Bring in the columns that most want to be non-zero at any of these penalties."""
        if len(self.chosen) == len(self.gradient):
            return 0
        l1, _, bounded, slack = self.columns
        sizes = gradients if bounded.any() else np.abs(gradients)
        levels = np.maximum(penalties, 1e-300)[:, None] * leeway
        wants = ((sizes - slack) / levels).max(axis=0) / np.maximum(l1, 1e-300)
        wants[self.chosen] = 0
        new = np.flatnonzero(wants > 1)
        if len(new) > (most := max(64, len(self.chosen) // 2)):
            new = new[np.argsort(-wants[new], kind="stable")[:most]]
        self.extend(new)
        return len(new)

    def _steps(self, penalties: Floats, gradient: Floats) -> tuple[Floats, Floats]:
        """The minima of the quadratic model about the present point."""
        point, columns = self.point, self.columns[:, self.chosen]
        columns[3] /= 4
        total = point.scores.sum() * self.table.centred
        pull = gradient - total * self.centres
        path = self.quadratic.solve(self.gram, pull, point.b, penalties, columns)
        return point.intercept + total / self.curvatures.sum() - (
            path - point.b
        ) @ self.centres, path

    def _objective(self, point: _Point, penalty: float) -> float:
        l1, l2 = self.columns[:2, self.chosen]
        return float(point.deviance / 2 + penalty * (l1 @ np.abs(point.b) + l2 @ point.b**2 / 2))

    def _distance(self, point: _Point, gradient: Floats, penalty: float) -> float:
        excess = _excess(gradient, point.b, penalty, self.columns[:, self.chosen]).max(initial=0)
        return max(excess, abs(point.scores.sum()) * self.table.centred / self.slack)

    def _newton(self, penalty: float) -> None:
        gradient, distance = self.gradient[self.chosen], np.inf
        for _ in range(_MOST_ITERATIONS):
            start, value = self.point, self._objective(self.point, penalty)
            (intercept,), (b,) = self._steps(np.array([penalty]), gradient)
            for halvings in range(50):  # noqa: B007
                point = self.at(intercept, b)
                if self._objective(point, penalty) <= value + 1e-13 * abs(value):
                    self.point = point
                    break
                intercept, b = (intercept + start.intercept) / 2, (b + start.b) / 2
            gradient = self.gradient[self.chosen] = self.x @ self.point.scores
            earlier, distance = distance, self._distance(self.point, gradient, penalty)
            if distance <= 1:
                return
            if halvings or distance > earlier / 6:
                self.refresh()
        self.converged = False

    def _accelerated(self, penalty: float) -> None:
        """FISTA (Beck and Teboulle, 2009), with the restarts of O'Donoghue and Candes (2015)."""
        table, (l1, l2, bounded, _) = self.table, self.columns[:, self.chosen]
        means, squares = (
            table.shifted_means[self.chosen] * table.centred,
            table.squares[self.chosen],
        )
        metric = np.append(1.0, np.where(squares > 0, squares, np.inf))

        def probe(v: Floats) -> tuple[_Point, Floats, Floats]:
            point = self.at(v[0] - means @ v[1:], v[1:])
            gradient, total = self.x @ point.scores, point.scores.sum() * table.centred
            return point, gradient, np.append(total, gradient - total * means)

        last = ahead = np.append(self.point.intercept + means @ self.point.b, self.point.b)
        stiffness, run = float(self.point.curvatures.sum()), 0
        for _ in range(100 * _MOST_ITERATIONS):
            pull = probe(ahead)[2]
            while True:
                rates = 1 / (stiffness * metric)
                new = ahead + rates * pull
                sizes = np.where(bounded, new[1:], np.abs(new[1:])) - rates[1:] * penalty * l1
                new[1:] = np.sign(new[1:]) * np.maximum(sizes, 0) / (1 + rates[1:] * penalty * l2)
                self.point, gradient, after = probe(new)
                move = new - ahead
                scaled = np.where(rates > 0, move / rates, 0)
                if (pull - after) @ move <= scaled @ move or stiffness > ENORMOUS:
                    break
                stiffness *= 2
            if self._distance(self.point, gradient, penalty) <= 1:
                self.gradient[self.chosen] = gradient
                return
            run = 0 if scaled @ (new - last) < 0 else run + 1
            last, ahead = new, new + run / (run + 3) * (new - last)
        self.converged = False

    def _solve(self, penalties: Floats) -> tuple[Floats, Floats, Floats]:
        """On the columns in play: the intercepts, the slopes, and the rows' scores."""
        fits = len(self.chosen) <= len(self.gram)
        if self.loss is None and fits:
            intercepts, path = self._steps(penalties, self.gradient[self.chosen])
            residuals = self.table.y[0] - path @ self.x - intercepts[:, None]
            self.end = self.at(intercepts[-1], path[-1])
            return intercepts, path, residuals * self.table.shares
        points = []
        for penalty in penalties:
            (self._newton if fits else self._accelerated)(penalty)
            points.append(self.point)
        self.end = self.point
        intercepts, path, _, scores, _ = map(np.array, zip(*points, strict=True))
        return intercepts, path, scores

    def advance(self, penalties: Floats) -> tuple[Floats, Floats]:
        self.admit(self.gradient[None], penalties[-1:], 0.95)
        while True:
            intercepts, path, scores = self._solve(penalties)
            if len(self.chosen) == len(self.gradient) and self.loss is not None:
                return intercepts, path
            gradients = np.ascontiguousarray((self.table.x @ scores.T).T)
            if not self.admit(gradients, penalties):
                self.point, self.gradient = self.end, gradients[-1]
                return intercepts, path
