// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Model: y ~ weibull(shape, scale).
// Target: mean.
// Solution: Jeffreys' prior divided by the mean, with a local tilt at the MLE, which depends on the
// data.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real scale, real shape, data real log_target_limit, data real log_weight_at_mode,
      data real tilt_origin, data real tilt_slope) {
    real lgamma_shape = lgamma(1 + 1 / shape);
    real log_scale = log(scale);
    return fmin(-log_weight_at_mode - tilt_slope * (log_scale + lgamma_shape - tilt_origin),
        3 - fmax(0, log_scale + lgamma_shape - log_target_limit)) - 2 * log_scale - lgamma_shape;
  }

  // The prior behind the intervals
  real interval_log_prior(real scale, real shape) {
    return -log(scale) - log(shape);
  }

  // y ~ weibull(shape, scale), up to a constant, with row i counted weight[i] times
  real weighted_weibull_lpdf(data vector y, real scale, real shape, data real n,
      data real sum_log_y, data vector weight) {
    real log_scale = log(scale);
    return shape * sum_log_y + (log(shape) - shape * log_scale) * n
        - dot_product(weight, exp(shape * (log(y) - log_scale)));
  }

  // The target
  real target_at(real scale, real shape) {
    return scale * tgamma(1 + 1 / shape);
  }
}
data {
  int<lower=0> N;
  real log_target_limit;  // past this log size of the target, the cap falls in step
  real log_weight_at_mode;  // the uncapped log weight at the base posterior's mode
  real n;  // number of observations
  real sum_log_y;  // sum of log(y)
  // where the tilt is 0: the target at the base posterior's mode, on the tilt's scale
  real tilt_origin;
  real tilt_slope;  // what cancels the base prior's matching error at the MLE
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  vector[2] centre;  // Stan samples z, which is near a standard normal
  matrix[2, 2] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
}
parameters {
  vector[2] z;
}
transformed parameters {
  vector[2] free = centre + spread * z;  // on an unbounded scale
  real<lower=0> shape = exp(free[1]);
  real<lower=0> scale = exp(free[2]);
  real lprior = for_intervals ? interval_log_prior(scale, shape)
      : log_prior(scale, shape, log_target_limit, log_weight_at_mode, tilt_origin, tilt_slope);
}
model {
  // Prior
  target += lprior;
  target += free[2] + free[1];  // the Jacobian of that scale

  // Likelihood
  y ~ weighted_weibull(scale, shape, n, sum_log_y, weight);
}
generated quantities {
  real target_value = target_at(scale, shape);
}
