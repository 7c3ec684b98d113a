// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Model: y ~ poisson(exp(theta)).
// Target: mean.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan 0.3.0. Edit it, then call model.fit(data, stan_file=path), or give it to
// CmdStan with model.stan_data(data, newdata).
functions {
  // y ~ poisson(exp(theta)), up to a constant, from sufficient statistics
  real poisson_log_likelihood(real theta, data real n, data real sum_y) {
    return theta * sum_y - exp(theta) * n;
  }

  // The target
  real target_at(real theta) {
    return exp(theta);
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
  real theta = free_centre + free_spread * z;
  real lprior = 0;
}
model {
  // Prior
  target += lprior;

  // Likelihood
  target += poisson_log_likelihood(theta, n, sum_y);
}
generated quantities {
  real target_value = target_at(theta);
}
