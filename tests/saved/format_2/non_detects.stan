// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Model: y ~ lognormal(mu, sigma).
// Target: mean.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real mu, real sigma) {
    return -mu - 0.5 * square(sigma) - 3 * log(sigma);
  }

  // The prior behind the intervals
  real interval_log_prior(real sigma) {
    return -log(sigma);
  }

  // y ~ lognormal(mu, sigma), up to a constant, from sufficient statistics
  real lognormal_log_likelihood(real mu, real sigma, data real mean_log_y, data real n,
      data real sum_centred_log_y_squared) {
    return (-log(sigma) - 0.5 * square(mean_log_y - mu) / square(sigma)) * n
        - 0.5 * sum_centred_log_y_squared / square(sigma);
  }

  // The target
  real target_at(real mu, real sigma) {
    return exp(mu + 0.5 * square(sigma));
  }
}
data {
  real mean_log_y;  // mean of log(y)
  real n;  // number of observations
  real sum_centred_log_y_squared;  // sum of (log(y) - mean_log_y)**2
  vector[2] centre;  // Stan samples z, which is near a standard normal
  matrix[2, 2] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
}
parameters {
  vector[2] z;
}
transformed parameters {
  vector[2] free = centre + spread * z;  // on an unbounded scale
  real mu = free[1];
  real<lower=0> sigma = exp(free[2]);
  real lprior = for_intervals ? interval_log_prior(sigma) : log_prior(mu, sigma);
}
model {
  // Prior
  target += lprior;
  target += free[2];  // the Jacobian of that scale

  // Likelihood
  target += lognormal_log_likelihood(mu, sigma, mean_log_y, n, sum_centred_log_y_squared);
}
generated quantities {
  real target_value = target_at(mu, sigma);
}
