"""Linear models that are right, fast and honest, at any size."""

lazy from betahat.assess.anova import anova as anova
lazy from betahat.assess.check import check as check
lazy from betahat.assess.collinearity import condition_indices as condition_indices, vif as vif
lazy from betahat.assess.comparison import compare as compare
lazy from betahat.assess.influence import influence as influence
lazy from betahat.assess.replicates import lack_of_fit as lack_of_fit
lazy from betahat.assess.residual_tests import residual_tests as residual_tests
lazy from betahat.assess.series import acf as acf, ljung_box as ljung_box, pacf as pacf
lazy from betahat.assess.validation import cross_validate as cross_validate, evaluate as evaluate
lazy from betahat.core.errors import BetahatError as BetahatError, BetahatWarning as BetahatWarning
lazy from betahat.core.threads import threads as threads
lazy from betahat.data.files import read as read, scan as scan
lazy from betahat.models.arima import arima as arima
lazy from betahat.models.classify import classify as classify
lazy from betahat.models.components import kernel_pca as kernel_pca, pca as pca
lazy from betahat.models.curve.fitting import curve as curve
lazy from betahat.models.curve.tangent import linearize as linearize
lazy from betahat.models.density import density as density
lazy from betahat.models.erm import erm as erm
lazy from betahat.models.glm import glm as glm
lazy from betahat.models.networks import autoencoder as autoencoder, last_layer as last_layer
lazy from betahat.models.ols import ols as ols
lazy from betahat.models.penalised import elastic_net as elastic_net, lasso as lasso, ridge as ridge
lazy from betahat.models.projected import pcr as pcr, pls as pls
lazy from betahat.models.quantile import quantile as quantile
lazy from betahat.models.robust import robust as robust
lazy from betahat.models.select import select as select
lazy from betahat.models.stacked import stacked as stacked
lazy from betahat.models.tree import model_tree as model_tree
lazy from betahat.reporting.page import report as report
lazy from betahat.reporting.plotting import plot as plot
lazy from betahat.reporting.side_by_side import table as table
lazy from betahat.results.fit import Fit as Fit
lazy from betahat.results.loading import load as load
lazy from betahat.results.process import Arma as Arma

__version__ = "0.2.0"
__all__ = sorted(name for name in dir() if not name.startswith("_"))
