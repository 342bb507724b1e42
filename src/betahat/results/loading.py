"""A saved model as a fit again."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from betahat.core.errors import BetahatError
from betahat.core.threads import computing
from betahat.data.columns import Batch, Labels, text_levels
from betahat.data.source import MemorySource
from betahat.design.design import Design
from betahat.design.features import Step
from betahat.design.functions import CONSTANTS
from betahat.design.levels import Levels
from betahat.formula.tree import Name
from betahat.numerics.block import Block
from betahat.results import plain
from betahat.results.arima import Arima, ArimaFit
from betahat.results.classes import Classifier
from betahat.results.components import Components, Encoding
from betahat.results.curve import Curve
from betahat.results.density import Density
from betahat.results.estimates import Estimates
from betahat.results.fit import Fit, common_fields
from betahat.results.generalised import Generalised
from betahat.results.grouped import GroupedFit
from betahat.results.groups import Groups
from betahat.results.linear import Linear
from betahat.results.path import Steps
from betahat.results.predictor import Predictor, Request
from betahat.results.resistant import Quantiles, Robust
from betahat.results.single import SingleFit
from betahat.results.stacked import StackedFits
from betahat.results.storage import damaged, read_model
from betahat.results.tree import ClassTrees, TreeFit, Trees

PREDICTORS: dict[str, type[Predictor]] = {
    kind.kind: kind
    for kind in (
        Linear,
        Curve,
        Generalised,
        Classifier,
        Density,
        Encoding,
        Robust,
        Quantiles,
        Trees,
        ClassTrees,
        Arima,
    )
}


_FITS: dict[str, type[SingleFit]] = {"encoding": Components, "tree": TreeFit, "arima": ArimaFit}


def fit_from_plain(model: Mapping[str, Any]) -> Fit:
    if model["kind"] == "groups":
        common = common_fields(model)
        groups = Groups(
            common[2].spec.keys["by"],
            [Levels.from_plain(each) for each in model["levels"]],
            model["keys"],
        )
        singles = {group: _single_from_plain(own) for group, own in model["singles"]}
        return GroupedFit(
            *common,
            groups,
            model["stack"] and StackedFits(**model["stack"]),
            singles,
            dict(model["failures"]),
        )
    return _single_from_plain(model)


def _single_from_plain(model: Mapping[str, Any]) -> SingleFit:
    if model["kind"] not in PREDICTORS:
        raise BetahatError(
            f"The model is of kind {model['kind']!r}, from a newer betahat. Upgrade betahat."
        )
    predictor: Any = PREDICTORS[model["kind"]](**model["predictor"])
    return _FITS.get(predictor.kind, SingleFit)(
        *common_fields(model),
        predictor,
        Estimates.from_plain(model["estimates"]),
        model["stats"],
        span=model["span"],
        tables=model["tables"],
        steps=Steps(**model["steps"]) if model.get("steps") else None,
    )


def _made_up_columns(design: Design) -> dict[str, Any]:
    """Three rows, of the right kinds."""
    examples = {"text": Labels(np.zeros(3, int), text_levels([""])), "date": np.zeros(3, "M8[D]")}
    columns = {name: examples.get(kind, np.ones(3)) for name, kind in design.kinds.items()}
    for factor in design.factors:
        if isinstance(factor.node, Name) and factor.levels is not None:
            columns[factor.node.name] = Labels(np.zeros(3, int), factor.levels.values)
    for state in design.states.values():
        columns |= _made_up_columns(state.design) if isinstance(state, Step) else {}
    matrices = (
        v
        for v in (*design.variables.values(), *design.responses)
        if v.suffixes and isinstance(v.node, Name)
    )
    return columns | {v.node.label: np.ones((3, v.width)) for v in matrices}


def _try_out(fit: Fit) -> None:
    """Use every part once, so that a file whose parts disagree is refused now and not later."""
    design, singles = (
        fit.design,
        list(fit.singles.values()) if isinstance(fit, GroupedFit) else [fit],
    )
    for single in singles:
        assert isinstance(single, SingleFit)
        single.predictor.verify()
    for each in (fit, *singles):
        names = {name for node in each.design.spec.nodes for name in node.names}
        assert names <= {*each.design.kinds, *CONSTANTS}
    _ = str(fit), fit.terms, fit.stats
    for own in [fit, *singles[:20]] if isinstance(fit, GroupedFit) else singles:
        with suppress(BetahatError), warnings.catch_warnings(action="ignore"):
            own.augment(MemorySource.of(Batch(_made_up_columns(design), range(3))))
    for single in singles[:20]:
        assert isinstance(single, SingleFit)
        layout, count = single.design.layout, len(single.design.response_names)
        if isinstance(single.predictor, Arima):
            assert single.predictor.slopes.shape == (
                layout.predictors - single.design.spec.intercept,
            )
        elif not layout.sparse:
            columns = [np.ones(1)] * (layout.width - layout.responses - 1)
            block = Block(range(1), columns, codes=[np.zeros(1, np.int32)] * len(layout.groupings))
            request = Request(None if single.classes is not None else "confidence")
            assert single.predictor.score(
                block, single.design, single.estimates, request
            ).prediction.shape == (count, 1)
    if isinstance(fit, GroupedFit):
        solved = set[int]()
        if (stack := fit.stack) is not None:
            solved = set(np.flatnonzero(stack.solved).tolist())
            assert stack.corrections.shape == stack.coefficients.shape
        assert {*fit.singles, *fit.failures, *solved} == set(range(len(fit)))


def load(path: str | os.PathLike[str]) -> Fit:
    """Open a model that `fit.save` wrote. Nothing in the file is run."""
    content = read_model(path)
    try:
        fit = fit_from_plain(plain.decode(content))
        with computing():
            _try_out(fit)
    except BetahatError:
        raise
    except Exception as error:
        raise damaged(path, "its parts do not fit together") from error
    return fit
