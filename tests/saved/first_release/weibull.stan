// Model: weibull, with log density (shape - 1)*(-log(scale) + log(y)) - exp(shape*(-log(scale) +
// log(y))) - log(scale) + log(shape).
// Target: mean.
// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Solution: Jeffreys' prior divided by the mean, with a local tilt at the MLE, which depends on the
// data.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). The predictive mean is the average of target_value
// over the draws.
functions {
  // Up to a constant
  real log_prior(real scale, real shape, data real target_at_mle, data real tilt_strength,
      data real tilt_width) {
    return -tilt_strength * tanh((scale * tgamma(1 + 1 / shape) - target_at_mle) / tilt_width) - 2
        * log(scale) - lgamma(1 + 1 / shape);
  }

  // Used only for intervals
  real interval_log_prior(real scale, real shape) {
    return -log(scale) - log(shape);
  }

  // The target
  real target_at(real scale, real shape) {
    return scale * tgamma(1 + 1 / shape);
  }
}
data {
  int<lower=0> N;
  real n;  // number of observations
  real sum_log_y;  // sum of log(y)
  real target_at_mle;  // the target at the MLE
  real tilt_strength;  // R / sqrt(V) at the MLE, where R is the base prior's matching error
  real tilt_width;  // sqrt(V), where V is n times the plug-in's variance
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  // The sampler works on z, where the posterior is near a standard normal
  vector[2] centre;
  matrix[2, 2] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
}
parameters {
  vector[2] z;
}
transformed parameters {
  real<lower=0> shape;
  real<lower=0> scale;
  {
    vector[2] free = centre + spread * z;
    shape = exp(free[1]);
    scale = exp(free[2]);
    jacobian += free[2] + free[1];
  }
  real lprior = for_intervals ? interval_log_prior(scale, shape) : log_prior(scale, shape,
      target_at_mle, tilt_strength, tilt_width);
}
model {
  // Prior
  target += lprior;

  // Likelihood, up to a constant
  real log_term = log(scale);
  target += shape * sum_log_y + (log(shape) - shape * log_term) * n - dot_product(weight, exp(shape
      * (log(y) - log_term)));
}
generated quantities {
  real target_value = target_at(scale, shape);
}
