// Model: poisson, with log density -rate + y*log(rate) - loggamma(y + 1).
// Target: mean.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: exact, in closed form.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). The predictive mean is the average of target_value
// over the draws.
functions {
  // Up to a constant
  real log_prior(real rate) {
    return -log(rate);
  }

  // The target
  real target_at(real rate) {
    return rate;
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
  real<lower=0> rate;
  {
    vector[1] free = centre + spread * z;
    rate = exp(free[1]);
    jacobian += free[1];
  }
  real lprior = log_prior(rate);
}
model {
  // Prior
  target += lprior;

  // Likelihood, up to a constant
  target += log(rate) * sum_y - rate * n;
}
generated quantities {
  real target_value = target_at(rate);
}
