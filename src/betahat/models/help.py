"""The help for options that several models share."""

SHARED = """
        formula: The response and the terms, such as "y ~ x + log(z) * g".
        data: A frame, an Arrow table, a mapping of names to arrays, or a path or glob.
        family: The response's distribution. The quasi families estimate a dispersion.
        link: By default identity for gaussian, logit for binomial, and log for the rest.
        trials: For binomial, a column or expression: the response then counts successes.
        power: For tweedie, the power of the mean that the variance follows; by default 1.5.
        theta: For negative_binomial, a known theta.
        positive: Of two labels, the one that is the event; by default the last.
        weights: A column or expression that weights the rows.
        weight_type: What the weights are: precisions (the default), counts of identical rows, or
            inverse probabilities of being sampled.
        offset: A column or expression that enters with a coefficient of 1.
        se: The kind of standard errors; by default classical, or HC1 with sampling weights.
        lags: For Newey-West errors; by default 4*(n/100)^(2/9).
        cluster: One or more columns to cluster the errors by.
        level: The coverage of the intervals.
        folds: For cross-validation: their number, or a column of fold labels.
        rule: The least cross-validated error, or the simplest model within a standard error of it.
        seed: For whatever is random.
        impute: Fill missing predictors with training means and modes, in place of dropping rows.
        features: A fit from pca, kernel_pca or autoencoder, or text such as "pca(components=3)".
            It is fitted again to these rows, and its scores replace the terms that it is made from.
        where: A condition that picks the rows, such as "year < 2005".
        by: One or more columns; each of their groups gets its own fit.
"""
