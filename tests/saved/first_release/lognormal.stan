// Model: lognormal, with log density -log(sigma) - log(y) - log(pi)/2 - log(2)/2 - (-mu +
// log(y))**2/(2*sigma**2).
// Target: mean.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: in closed form, capped far out so that the mean is finite.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). The predictive mean is the average of target_value
// over the draws.
functions {
  // Up to a constant
  real log_prior(real mu, real sigma, data real log_target_limit, data real log_weight_at_mode) {
    return fmin(-log_weight_at_mode - 0.5 * mu - 0.25 * square(sigma), 3 - fmax(0, mu + 0.5
        * square(sigma) - log_target_limit)) - 4 * log(sigma);
  }

  // Used only for intervals
  real interval_log_prior(real sigma) {
    return -log(sigma);
  }

  // The target
  real target_at(real mu, real sigma) {
    return exp(mu + 0.5 * square(sigma));
  }
}
data {
  real log_target_limit;  // past this log size of the target, the cap falls in step
  real log_weight_at_mode;  // the uncapped log weight at the base posterior's mode
  real mean_log_y;  // mean of log(y)
  real n;  // number of observations
  real sum_centred_log_y_squared;  // sum of centred_log_y**2
  // The sampler works on z, where the posterior is near a standard normal
  vector[2] centre;
  matrix[2, 2] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
}
parameters {
  vector[2] z;
}
transformed parameters {
  real mu;
  real<lower=0> sigma;
  {
    vector[2] free = centre + spread * z;
    mu = free[1];
    sigma = exp(free[2]);
    jacobian += free[2];
  }
  real lprior = for_intervals ? interval_log_prior(sigma) : log_prior(mu, sigma, log_target_limit,
      log_weight_at_mode);
}
model {
  // Prior
  target += lprior;

  // Likelihood, up to a constant
  target += (-log(sigma) - 0.5 * square(mean_log_y - mu) / square(sigma)) * n - 0.5
      * sum_centred_log_y_squared / square(sigma);
}
generated quantities {
  real target_value = target_at(mu, sigma);
}
