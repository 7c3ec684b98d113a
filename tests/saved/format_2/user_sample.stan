// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y has the log density log(y) - 2*log(s) - y**2/(2*s**2).
// Target: mean.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real s) {
    return -2.5 * log(s);
  }

  // y has the log density log(y) - 2*log(s) - y**2/(2*s**2), up to a constant, from sufficient
  // statistics
  real custom_log_likelihood(real s, data real n, data real sum_y_squared) {
    return -2 * log(s) * n - 0.5 * sum_y_squared / square(s);
  }

  // The target
  real target_at(real s) {
    return 0.5 * sqrt(2) * sqrt(pi()) * s;
  }
}
data {
  real n;  // number of observations
  real sum_y_squared;  // sum of y**2
  real free_centre, free_spread;  // Stan samples z, which is near a standard normal
}
parameters {
  real z;
}
transformed parameters {
  real free = free_centre + free_spread * z;  // on an unbounded scale
  real<lower=0> s = exp(free);
  real lprior = log_prior(s);
}
model {
  // Prior
  target += lprior;
  target += free;  // the Jacobian of that scale

  // Likelihood
  target += custom_log_likelihood(s, n, sum_y_squared);
}
generated quantities {
  real target_value = target_at(s);
}
