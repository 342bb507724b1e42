"""The models, by name. Reading this imports none of them."""

# Each of these modules of `models` has a function of the model's name, and its `MODEL`.
MODULES = {
    "ols": "ols",
    "curve": "curve.fitting",
    "glm": "glm",
    "classify": "classify",
    "erm": "erm",
    "density": "density",
    "robust": "robust",
    "quantile": "quantile",
    "model_tree": "tree",
    "arima": "arima",
    "ridge": "penalised",
    "lasso": "penalised",
    "elastic_net": "penalised",
    "select": "select",
    "pcr": "projected",
    "pls": "projected",
    "pca": "components",
    "kernel_pca": "components",
    "autoencoder": "networks",
    "last_layer": "networks",
}
