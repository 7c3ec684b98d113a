// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y ~ pareto(scale, shape).
// Target: mean.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan 0.3.0. Edit it, then call model.fit(data, stan_file=path), or give it to
// CmdStan with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real shape) {
    return log(abs(shape - 1)) - log(shape);
  }

  // y ~ pareto(scale, shape), up to a constant, from sufficient statistics
  real pareto_log_likelihood(real shape, data real n, data real scale, data real sum_log_y) {
    return (shape * log(scale) + log(shape)) * n - shape * sum_log_y;
  }

  // The target
  real target_at(real shape, data real scale) {
    return (shape - 1 > 0 ? scale * shape / (shape - 1) : positive_infinity());
  }
}
data {
  real n;  // number of observations
  real scale;
  real sum_log_y;  // sum of log(y)
  real free_centre, free_spread;  // Stan samples z, which is near a standard normal
}
parameters {
  real z;
}
transformed parameters {
  real free = free_centre + free_spread * z;  // on an unbounded scale
  real<lower=1> shape = exp(free) + 1;
  real lprior = log_prior(shape);
}
model {
  // Prior
  target += lprior;
  target += free;  // the Jacobian of that scale

  // Likelihood
  target += pareto_log_likelihood(shape, n, scale, sum_log_y);
}
generated quantities {
  real target_value = target_at(shape, scale);
}
