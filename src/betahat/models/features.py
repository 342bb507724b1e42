"""`features=`: fit a transformer to a model's own rows, and put its scores in place of terms."""

from dataclasses import replace
from typing import Any

from betahat.core.errors import BetahatError, require_choice
from betahat.data.source import Source
from betahat.design.evaluation import Evaluator
from betahat.design.features import Step, features_call
from betahat.design.spec import Spec
from betahat.formula.parser import parse_expression
from betahat.formula.terms import Term
from betahat.formula.tree import FEATURES, Call, Name, is_call
from betahat.models import registry
from betahat.results.components import Components
from betahat.results.recipe import Recipe

TRANSFORMERS = ("pca", "kernel_pca", "autoencoder")


def described(given: Any) -> dict[str, Any]:
    """The transformer's recipe, as plain data. Without a formula it takes all the model's terms."""
    if isinstance(given, Components):
        return vars(given.recipe)
    call = parse_expression(given, "features") if isinstance(given, str) else None
    call = Call((), call.name) if isinstance(call, Name) else call
    if not isinstance(call, Call) or call.arguments or call.names:
        raise BetahatError(
            "features must be a fit from pca, kernel_pca or autoencoder, or text such as "
            "'pca(components=3)'."
        )
    require_choice("features", call.function, TRANSFORMERS)
    options = {name: Evaluator({}, {})(value) for name, value in call.options.items()}
    options = {
        k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in options.items()
    }
    for name in options.keys() & {"weights", "weight_type", "where", "impute"}:
        raise BetahatError(
            f"In features={given!r}, {name}= does not apply: the features are fitted to the "
            f"model's own rows. Give {name}= to the model."
        )
    if not isinstance(options.get("scale", True), bool):
        raise BetahatError(f"In features={given!r}, scale must be True or False.")
    return vars(registry.recipe_of(call.function, None, **options))


def _inner_spec(inner: Recipe, spec: Spec, source: Source) -> Spec:
    if inner.formula is None:
        terms = spec.encoded or spec.terms
        inner = replace(
            inner, formula="~ " + " + ".join(":".join(v.text for v in t) for t in terms)
        )
    shared = {
        "where": None,
        "weights": None,
        "weight_type": None,
        "impute": "mean" if spec.impute else None,
    }
    own = registry.model_named(inner.model).specify(
        replace(inner, options=inner.options | shared), source
    )
    if leaked := set(own.inputs) & set(spec.columns_of(spec.responses)):
        raise BetahatError(
            f"The features are made from the response, {min(leaked)!r}. Leave it out of their "
            f"formula, as in '~ . - {Name(min(leaked)).text}'."
        )
    return own


def in_place_of(spec: Spec, inner: tuple[Term, ...], columns: list[str], source: Source) -> Spec:
    """The spec with the features where the terms that they are made from were."""
    taken = [{node.text for node in term} for term in inner]
    rest = [
        term
        for term in spec.terms
        if {node.text for node in term} not in taken and not is_call(term[0], FEATURES)
    ]
    return replace(spec, terms=((features_call(columns),), *rest), encoded=inner).resolved(source)


def with_features(recipe: Recipe, spec: Spec, source: Source) -> Spec:
    """The spec with its features learnt anew from the rows that it will use."""
    if recipe["features"] is None:
        return spec
    inner = Recipe(**recipe["features"])
    own = _inner_spec(inner, spec, source)
    outer = in_place_of(spec, own.terms, own.inputs, source)
    call = outer.terms[0][0]
    needed = [*outer.responses, *outer.offsets, *outer.key_nodes, *outer.numbers.values()]
    needed += [] if spec.impute else outer.variables[1:]
    own = replace(
        own,
        where=spec.where,
        weight_type=spec.weight_type,
        numbers={role: node for role, node in spec.numbers.items() if role == "weights"},
        required=tuple(Name(name) for name in outer.columns_of(needed)),
    )
    fit = registry.model_named(inner.model).estimate(inner, own.resolved(source), source)
    assert isinstance(fit, Components)
    step = Step.of(fit.design, fit.predictor.encoder, fit.design.outputs, fit.predictor.rows_held)
    return replace(outer, given={call.text: step})
