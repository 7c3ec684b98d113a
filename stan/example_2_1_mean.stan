// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y ~ poisson(rate).
// Target: mean.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan 0.3.0. Edit it, then call model.fit(data, stan_file=path), or give it to
// CmdStan with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real rate) {
    return -log(rate);
  }

  // y ~ poisson(rate), up to a constant, from sufficient statistics
  real poisson_log_likelihood(real rate, data real n, data real sum_y) {
    return log(rate) * sum_y - rate * n;
  }

  // The target
  real target_at(real rate) {
    return rate;
  }
}
data {
  real n;  // number of observations
  real sum_y;  // sum of y
  real free_centre, free_spread;  // Stan samples z, which is near a standard normal
}
parameters {
  real z;
}
transformed parameters {
  real free = free_centre + free_spread * z;  // on an unbounded scale
  real<lower=0> rate = exp(free);
  real lprior = log_prior(rate);
}
model {
  // Prior
  target += lprior;
  target += free;  // the Jacobian of that scale

  // Likelihood
  target += poisson_log_likelihood(rate, n, sum_y);
}
generated quantities {
  real target_value = target_at(rate);
}
