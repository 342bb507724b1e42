"""Held-out error of `arima` with no options, relative to that of R's `auto.arima`.

    python -m benchmarks.forecast_accuracy [CACHE.json]

`SERIES` was fixed before any result was seen. It has each monthly, quarterly and yearly series in
R's `datasets` and `forecast`, and their other short series of frequency 1, less duplicates and the
indicator `Seatbelts[, "law"]`. R's results are read from CACHE.json if it exists, or written there.
"""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

import betahat as bh

SEATBELT_COLUMNS = ["DriversKilled", "front", "rear", "kms", "PetrolPrice", "VanKilled"]
SERIES = [
    *("AirPassengers", "UKDriverDeaths", "USAccDeaths", "co2", "fdeaths", "ldeaths", "mdeaths"),
    *("nottem", "sunspots", "gas", "wineind"),
    *(f"Seatbelts[, '{name}']" for name in SEATBELT_COLUMNS),
    *("JohnsonJohnson", "UKgas", "austres", "freeny.y", "presidents", "woolyrnq"),
    *("LakeHuron", "Nile", "airmiles", "discoveries", "lynx", "nhtemp", "sunspot.year", "treering"),
    *("BJsales", "BJsales.lead", "WWWusage", "lh"),
]
# By period: the horizons of the M3 competition.
HORIZONS = {12: 18, 4: 8, 1: 6}
# Each series is forecast from this many origins, a horizon apart.
ORIGIN_COUNT = 3
MAX_LENGTH = 600
MIN_TRAINING_LENGTH = 12

R_SCRIPT = """
suppressMessages(library(forecast))
cases <- list()
for (name in c({names})) {{
  series <- eval(parse(text=name)); period <- frequency(series)
  y <- tail(as.numeric(series), {max_length}); h <- c({horizons})[[as.character(period)]]
  for (n in length(y) - h * seq_len({origin_count})) if (n >= {min_length}) {{
    fit <- auto.arima(ts(y[1:n], frequency=period))
    cases[[length(cases) + 1]] <- list(
      name=name, period=period, training=y[1:n], actual=y[n + 1:h], model=as.character(fit),
      prediction=as.numeric(forecast(fit, h)$mean))
  }}
}}
cat(jsonlite::toJSON(cases, auto_unbox=TRUE, digits=NA, na="null"))
"""


def run_auto_arima():
    """Return JSON with the training values, held-out values and R's forecast for each origin."""
    script = R_SCRIPT.format(
        names=", ".join(map(json.dumps, SERIES)),
        horizons=", ".join(f"'{period}'={horizon}" for period, horizon in HORIZONS.items()),
        max_length=MAX_LENGTH,
        min_length=MIN_TRAINING_LENGTH,
        origin_count=ORIGIN_COUNT,
    )
    return subprocess.run(
        ["Rscript", "-"], input=script, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def load_cases(cache_path):
    if cache_path is None:
        return json.loads(run_auto_arima())
    if not cache_path.exists():
        cache_path.write_text(run_auto_arima())
    return json.loads(cache_path.read_text())


def compare_forecasts(case):
    """Return the ratio of the mean absolute errors, and whether the two orders are equal."""
    y, actual = (np.array(case[key], float) for key in ("training", "actual"))
    step = np.timedelta64(12 // case["period"], "M")
    dates = np.datetime64("1400-01") + step * np.arange(len(y))
    with warnings.catch_warnings(action="ignore", category=bh.BetahatWarning):
        fit = bh.arima("y ~ 1", {"date": dates, "y": y}, time="date")
    error, r_error = (
        np.nanmean(np.abs(actual - np.array(prediction)))
        for prediction in (fit.forecast(len(actual))["prediction"], case["prediction"])
    )
    return error / r_error, fit.title == case["model"].split()[0]


def main(arguments):
    cases = load_cases(Path(arguments[0]) if arguments else None)
    ratios, same_order = np.array([compare_forecasts(case) for case in cases]).T
    names = np.array([case["name"] for case in cases])
    log_ratios = [np.log(ratios[names == name]).mean() for name in SERIES]
    for name, log_ratio in zip(SERIES, log_ratios, strict=True):
        print(f"{name:<30} {np.exp(log_ratio):.3f}")
    print(
        f"Geometric mean over {len(SERIES)} series: {np.exp(np.mean(log_ratios)):.3f}. "
        f"Same order as auto.arima at {same_order.sum():.0f} of {len(cases)} origins."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
