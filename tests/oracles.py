"""Reference computations that share no code with the package."""

import numpy as np
from scipy import integrate, optimize, special, stats

MAX_RELATIVE_MCSE = 0.01  # of the interval's width: the error of a plain average of about 650 independent draws


def assert_within_mcse(table, expected, slack=0.0, max_relative_mcse=MAX_RELATIVE_MCSE):
    """Means are within four Monte Carlo errors, plus the rounding or error of `expected`, and those errors are small.

    An error is measured against the interval's width, or against the mean where the interval is unbounded.
    """
    mean, mcse = table["mean"].to_numpy(), table["mcse"].to_numpy()
    lower, upper = table[["mean_lower", "mean_upper"] if "mean_lower" in table else ["lower", "upper"]].to_numpy().T
    width = upper - lower
    details = table.assign(expected=expected).to_string()
    assert (mcse <= max_relative_mcse * np.where(np.isfinite(width), width, 4 * np.abs(mean))).all(), details
    assert (np.abs(mean - np.asarray(expected)) <= 4 * mcse + slack).all(), details


def assert_same(first, second, max_relative_mcse=MAX_RELATIVE_MCSE):
    """Two tables of predictions agree within their Monte Carlo errors."""
    assert_within_mcse(
        first,
        second["mean"].to_numpy(),
        4 * second["mcse"].to_numpy() + 1e-9 * abs(second["mean"].to_numpy()),
        max_relative_mcse,
    )
    np.testing.assert_allclose(first["plug_in"], second["plug_in"], rtol=1e-6)


def spread_over_mcse(tables):
    """For each row, the spread of its mean over seeds, divided by its root-mean-square mcse."""
    means, errors = (np.array([table[name] for table in tables]) for name in ("mean", "mcse"))
    return means.std(0, ddof=1) / np.sqrt((errors**2).mean(0))


class Grid:
    """The trapezoid rule over a log density of unbounded coordinates, on a grid stretched from its mode."""

    def __init__(self, log_density, start, points=161, reach=3.6):
        def minus(point):
            return -np.nan_to_num(log_density(*np.asarray(point)[:, None])[0], nan=-1e300, neginf=-1e300)

        with np.errstate(all="ignore"):
            self.mode = optimize.minimize(
                minus, start, method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12, "maxiter": 4000}
            ).x
            steps = 1e-4 * np.eye(len(start))
            hessian = [
                [
                    minus(self.mode + a + b)
                    - minus(self.mode + a - b)
                    - minus(self.mode - a + b)
                    + minus(self.mode - a - b)
                    for a in steps
                ]
                for b in steps
            ]
            root = np.linalg.cholesky(np.linalg.inv(np.array(hessian) / 4e-8))
            axes = np.array(np.meshgrid(*[np.linspace(-reach, reach, points)] * len(start))).reshape(len(start), -1)
            self.coordinates = self.mode[:, None] + root @ np.sinh(axes)
            heights = log_density(*self.coordinates) + np.log(np.cosh(axes)).sum(0)
        self.log_weights = np.where(np.isfinite(heights), heights, -np.inf)

    def mean(self, function, log_factor=None):
        with np.errstate(all="ignore"):
            logs = self.log_weights + (0 if log_factor is None else log_factor(*self.coordinates))
            weights = np.nan_to_num(np.exp(logs - np.nanmax(logs)))
            return np.sum(np.where(weights > 0, weights * function(*self.coordinates), 0)) / weights.sum()


def log_det_two_columns(x, weights):
    """log det(X'WX) for an intercept and a slope; `weights` has a row for each point."""
    centre = (weights @ x / weights.sum(1))[:, None]
    return np.log(weights.sum(1) * (weights * (x - centre) ** 2).sum(1))


def logistic_row_means(x, y, rows, prior, extra=lambda intercept, slope: 0):
    """Capped row means for a logistic line, with `extra` added to the log prior after the mode is found."""
    middle, unit = x.mean(), x.std()
    x, rows, power = (x - middle) / unit, (np.asarray(rows) - middle) / unit, {"pmm": 0.5, "aup": 1}[prior]

    def log_slope(eta):
        return special.log_expit(eta) + special.log_expit(-eta)

    def base(a, b):
        eta = a[:, None] + b[:, None] * x
        return (y * eta + special.log_expit(-eta)).sum(1) + power * log_det_two_columns(x, np.exp(log_slope(eta)))

    mode = Grid(base, [0.0, 0.0], points=3).mode
    grid = Grid(lambda a, b: base(a, b) + extra(a - b * middle / unit, b / unit), mode, points=301, reach=5)

    def mean(row):
        level = log_slope(mode[0] + mode[1] * row)
        return grid.mean(
            lambda a, b: special.expit(a + b * row),
            lambda a, b: np.minimum(-power * (log_slope(a + b * row) - level), 3),
        )

    return np.array([mean(row) for row in rows])


def normal_average(function, loc=1.0, scale=1.0):
    density = stats.norm(loc, scale).pdf
    return integrate.quad(
        lambda x: function(x) * density(x),
        loc - 12 * scale,
        loc + 12 * scale,
        points=[loc],
        epsabs=1e-13,
        limit=200,
    )[0]


def logistic_log_prior(theta, loc=1.0, scale=1.0):
    """The closed form of the paper's logistic example, with its sign corrected."""
    second, first = (normal_average(lambda x, k=k: x**k * stats.logistic.pdf(theta * x), loc, scale) for k in (2, 1))
    return np.log(second / abs(first)) / 2


def lognormal_unbiased_means(x, y, rows):
    """The closed form of the 'aup' predictive mean in a log-normal regression with design `x`."""
    coefficients, (rss,) = np.linalg.lstsq(x, np.log(y))[:2]
    order, z = (
        (len(x) - x.shape[1]) / 2 + 1,
        np.sqrt(rss * (1 - np.sum(rows @ np.linalg.inv(x.T @ x) * rows, axis=1))),
    )
    return np.exp(rows @ coefficients + special.gammaln(order) + order * np.log(2 / z)) / (2 * special.kv(order, z))


def sample_with_log_moments(count, mean, spread):
    scores = stats.norm.ppf((np.arange(count) + 0.5) / count)
    return np.exp(mean + spread * scores / scores.std())
