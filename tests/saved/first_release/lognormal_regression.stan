// Model: lognormal regression with the identity link, and log density -v*(-eta +
// log(y))**2/(2*sigma**2) - log(sigma).
// Target: mean.
// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Solution: flat in the coefficients, times sigma**(-3), reweighted for each row in closed form,
// and capped.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). Row i's mean is the average of target_new[i] over the
// draws, weighted by exp(log_weight + log_weight_new[i]).
functions {
  // The target for one row
  real row_target(real eta, real sigma) {
    return exp(eta + 0.5 * square(sigma));
  }

  // The factor of the prior that belongs to one row
  real row_log_weight(real eta, real sigma, data real log_target_limit,
      data real log_weight_at_mode) {
    return fmin(-log_weight_at_mode - eta - 0.5 * square(sigma), 3 - fmax(0, eta + 0.5
        * square(sigma) - log_target_limit));
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  vector[N] v;
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  // The sampler works on z, where the posterior is near a standard normal
  vector[P] beta_centre;
  matrix[P, P] beta_spread;
  real log_sigma_centre;
  real<lower=0> log_sigma_spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
  int<lower=0> N_new;  // rows to predict
  matrix[N_new, P] X_new;
  vector[N_new] offset_new;
  vector[N_new] log_target_limit_new;  // past this log size of the target, the cap falls in step
  vector[N_new] log_weight_at_mode_new;  // the uncapped log weight at the base posterior's mode
}
transformed data {
  matrix[N, P] Z = X * beta_spread;
  vector[N] eta_centre = X * beta_centre + offsets;
  real sum_weight = (sum(weight) * (1));
  vector[rows(v)] weight_v = v .* weight;
  vector[N] residual = log(y) - eta_centre;
  real rss_centre = dot_product(weight_v, square(residual));
  vector[P] rss_slope = -2 * Z' * (weight_v .* residual);
  matrix[P, P] gram = Z' * diag_pre_multiply(weight_v, Z);
}
parameters {
  vector[P] z;
  real z_sigma;
}
transformed parameters {
  vector[P] beta = beta_centre + beta_spread * z;  // in the units of X
  real<lower=0> sigma = exp(log_sigma_centre + log_sigma_spread * z_sigma);
  jacobian += log(sigma);
}
model {
  // Prior
  if (for_intervals) {
    target += -log(sigma);
  } else {
    target += -3 * log(sigma);
  }

  // Likelihood, up to a constant
  real rss = rss_centre + dot_product(rss_slope + gram * z, z);  // of X * beta + offsets
  target += -0.5 * rss / square(sigma) - sum_weight * log(sigma);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      target_new[i] = row_target(eta_new[i], sigma);
      log_weight_new[i] = row_log_weight(eta_new[i], sigma, log_target_limit_new[i],
          log_weight_at_mode_new[i]);
    }
  }
}
