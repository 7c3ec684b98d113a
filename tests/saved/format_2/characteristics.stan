// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y ~ gamma(shape, shape / mu).
// Target: mean.
// Solution: exact, along characteristics from the level set of the target at the MLE.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real mu, real shape, data real target_at_mle) {
    return path_integral(mu, shape, target_at_mle);
  }

  // What accrues along the path, plus the log prior where it ends
  real path_integral(real mu, real shape, data real target_at_mle) {
    real log_mu = log(mu);
    vector[3] state = ode_rk45_tol(path_integral_rate, [log_mu, log(shape), 0]', 0, {1.0}, 1e-9,
        1e-9, 2000, log(target_at_mle) - log_mu)[1];
    real mu_free = state[1];
    real shape_free = state[2];
    return state[3] + 0.5 * shape_free + 0.5 * log(trigamma(exp(shape_free)) - exp(-shape_free))
        - mu_free;
  }

  // How the unbounded parameters, and last the log prior, change along the path
  vector path_integral_rate(real position, vector state, real span) {
    real mu_free = state[1];
    real shape_free = state[2];
    return span * [1, 0, 2]';
  }

  // The prior behind the intervals
  real interval_log_prior(real mu, real shape) {
    return 0.5 * log(trigamma(shape) - 1 / shape) - log(mu);
  }

  // y ~ gamma(shape, shape / mu), up to a constant, from sufficient statistics
  real gamma_log_likelihood(real mu, real shape, data real n, data real sum_log_y,
      data real sum_y) {
    return shape * sum_log_y + (shape * log(shape) - shape * log(mu) - lgamma(shape)) * n
        - shape * sum_y / mu;
  }

  // The target
  real target_at(real mu) {
    return mu;
  }
}
data {
  real n;  // number of observations
  real sum_log_y;  // sum of log(y)
  real sum_y;  // sum of y
  real target_at_mle;  // the target at the MLE
  vector[2] centre;  // Stan samples z, which is near a standard normal
  matrix[2, 2] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
}
parameters {
  vector[2] z;
}
transformed parameters {
  vector[2] free = centre + spread * z;  // on an unbounded scale
  real<lower=0> mu = exp(free[1]);
  real<lower=0> shape = exp(free[2]);
  real lprior = for_intervals ? interval_log_prior(mu, shape) : log_prior(mu, shape, target_at_mle);
}
model {
  // Prior
  target += lprior;
  target += free[1] + free[2];  // the Jacobian of that scale

  // Likelihood
  target += gamma_log_likelihood(mu, shape, n, sum_log_y, sum_y);
}
generated quantities {
  real target_value = target_at(mu);
}
