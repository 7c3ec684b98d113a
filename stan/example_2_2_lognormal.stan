// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y ~ lognormal(mu, sigma).
// Target: mean.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan 0.3.0. Edit it, then call model.fit(data, stan_file=path), or give it to
// CmdStan with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real mu) {
    return -0.5 * mu;
  }

  // y ~ lognormal(mu, sigma), up to a constant, from sufficient statistics
  real lognormal_log_likelihood(real mu, data real mean_log_y, data real n, data real sigma) {
    return -0.5 * square(mean_log_y - mu) * n / square(sigma);
  }

  // The target
  real target_at(real mu, data real sigma) {
    return exp(0.5 * square(sigma) + mu);
  }
}
data {
  real mean_log_y;  // mean of log(y)
  real n;  // number of observations
  real sigma;
  real free_centre, free_spread;  // Stan samples z, which is near a standard normal
}
parameters {
  real z;
}
transformed parameters {
  real mu = free_centre + free_spread * z;
  real lprior = log_prior(mu);
}
model {
  // Prior
  target += lprior;

  // Likelihood
  target += lognormal_log_likelihood(mu, mean_log_y, n, sigma);
}
generated quantities {
  real target_value = target_at(mu, sigma);
}
