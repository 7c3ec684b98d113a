// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y has the log density -log(2*pi)/2 - (y - x*exp(theta))**2/2.
// Target: mean, averaged over the covariates.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan 0.3.0. Edit it, then call model.fit(data, stan_file=path), or give it to
// CmdStan with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real theta) {
    return theta;
  }

  // y has the log density -log(2*pi)/2 - (y - x*exp(theta))**2/2, up to a constant, from sufficient
  // statistics
  real nonlinear_normal_log_likelihood(real theta, data real sum_x_squared, data real sum_x_y) {
    return exp(theta) * sum_x_y - 0.5 * exp(2 * theta) * sum_x_squared;
  }

  // The target
  real target_at(real theta, data real average_x) {
    return exp(theta) * average_x;
  }

  // The target for one row
  real row_target(real theta, real x_value) {
    return x_value * exp(theta);
  }
}
data {
  real average_x;  // average of x over its law
  real sum_x_squared;  // sum of x**2
  real sum_x_y;  // sum of x*y
  real free_centre, free_spread;  // Stan samples z, which is near a standard normal
  int<lower=0> N_new;  // rows to predict
  vector[N_new] x_new;
}
parameters {
  real z;
}
transformed parameters {
  real theta = free_centre + free_spread * z;
  real lprior = log_prior(theta);
}
model {
  // Prior
  target += lprior;

  // Likelihood
  target += nonlinear_normal_log_likelihood(theta, sum_x_squared, sum_x_y);
}
generated quantities {
  real target_value = target_at(theta, average_x);
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  for (i in 1:N_new) {
    target_new[i] = row_target(theta, x_new[i]);
  }
}
