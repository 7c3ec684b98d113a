// Model: gamma regression with the log link, and log density -v*shape*y*exp(-eta) + v*shape*(-eta +
// log(v) + log(shape)) + (v*shape - 1)*log(y) - loggamma(v*shape).
// Target: mean.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: the 'mm' prior of the coefficients, reweighted for each row in closed form, and capped.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). Row i's mean is the average of target_new[i] over the
// draws, weighted by exp(log_weight + log_weight_new[i]).
functions {
  // The target for one row
  real row_target(real eta) {
    return exp(eta);
  }

  // The factor of the prior that belongs to one row
  real row_log_weight(real eta, data real log_target_limit, data real log_weight_at_mode) {
    return fmin(-log_weight_at_mode - 0.5 * eta, 3 - fmax(0, eta - log_target_limit));
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  int<lower=0> N_distinct;
  vector[N_distinct] distinct_v;
  vector[N_distinct] distinct_weight;
  vector[N] v;
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  // The sampler works on z, where the posterior is near a standard normal
  vector[P] beta_centre;
  matrix[P, P] beta_spread;
  real log_shape_centre;
  real<lower=0> log_shape_spread;
  vector[P] leverage_sum;  // X' times the least-squares leverages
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
  real sum_weight_v_log_y = dot_product(weight, v .* log(y));
  vector[rows(v)] weight_v = v .* weight;
  real sum_weight_v = dot_product(weight, v);
  real sum_weight_v_log_v = dot_product(weight, v .* log(v));
  vector[rows(v)] weight_v_y = v .* weight .* y;
}
parameters {
  vector[P] z;
  real z_shape;
}
transformed parameters {
  vector[P] beta = beta_centre + beta_spread * z;  // in the units of X
  real<lower=0> shape = exp(log_shape_centre + log_shape_spread * z_shape);
  jacobian += log(shape);
}
model {
  vector[N] eta = eta_centre + Z * z;  // X * beta + offsets

  // Prior
  if (for_intervals) {
    target += -log(shape);
  } else {
    target += -0.5 * dot_product(leverage_sum, beta);
    target += -log(shape);
  }

  // Likelihood, up to a constant
  target += shape * sum_weight_v * log(shape) + shape * sum_weight_v_log_v + shape
      * sum_weight_v_log_y - shape * dot_product(weight_v, eta) - shape * dot_product(weight_v_y,
      exp(-eta)) - dot_product(distinct_weight, lgamma(shape * distinct_v));
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      target_new[i] = row_target(eta_new[i]);
      log_weight_new[i] = row_log_weight(eta_new[i], log_target_limit_new[i],
          log_weight_at_mode_new[i]);
    }
  }
}
