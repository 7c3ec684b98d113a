// Model: poisson, with log density theta*y - exp(theta) - loggamma(y + 1).
// Target: mean.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: exact, in closed form.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). The predictive mean is the average of target_value
// over the draws.
functions {
  // The target
  real target_at(real theta) {
    return exp(theta);
  }
}
data {
  real n;  // number of observations
  real sum_y;  // sum of y
  // The sampler works on z, where the posterior is near a standard normal
  vector[1] centre;
  matrix[1, 1] spread;
}
parameters {
  vector[1] z;
}
transformed parameters {
  real theta;
  {
    vector[1] free = centre + spread * z;
    theta = free[1];
  }
  real lprior = 0;
}
model {
  // Prior
  target += lprior;

  // Likelihood, up to a constant
  target += theta * sum_y - exp(theta) * n;
}
generated quantities {
  real target_value = target_at(theta);
}
