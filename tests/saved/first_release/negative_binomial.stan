// Model: negative_binomial regression with the log link, and log density -size*log1p(exp(eta)/size)
// + y*(eta - log(size) - log1p(exp(eta)/size)) - lbeta(y + 1, size) - log(size + y).
// Target: mean.
// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Solution: det I, reweighted for each row in closed form, and capped.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). Row i's mean is the average of target_new[i] over the
// draws, weighted by exp(log_weight + log_weight_new[i]).
functions {
  // log det(X'WX), up to a constant
  real log_det_information(data matrix Z, vector eta, real size, data vector weight) {
    vector[rows(eta)] exp_term = exp(eta);
    return log_determinant(Z' * diag_pre_multiply(size * weight .* exp_term ./ (size + exp_term),
        Z));
  }

  // The target for one row
  real row_target(real eta) {
    return exp(eta);
  }

  // The factor of the prior that belongs to one row
  real row_log_weight(real eta, data real log_target_limit, data real log_weight_at_mode) {
    return fmin(-log_weight_at_mode - eta, 3 - fmax(0, eta - log_target_limit));
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  int<lower=0> N_distinct;
  vector[N_distinct] distinct_weight;
  vector[N_distinct] distinct_y;
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  // The sampler works on z, where the posterior is near a standard normal
  vector[P] beta_centre;
  matrix[P, P] beta_spread;
  real log_size_centre;
  real<lower=0> log_size_spread;
  // For large data the sampler uses the tangent of log det(X'WX), and log_weight holds the rest
  int<lower=0, upper=1> defer_determinant;
  real log_det_centre;
  vector[P + 1] log_det_slope;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
  int<lower=0, upper=1> report_weights;  // 0 leaves log_weight to the caller
  int<lower=0> N_new;  // rows to predict
  matrix[N_new, P] X_new;
  vector[N_new] offset_new;
  vector[N_new] log_target_limit_new;  // past this log size of the target, the cap falls in step
  vector[N_new] log_weight_at_mode_new;  // the uncapped log weight at the base posterior's mode
}
transformed data {
  matrix[N, P] Z = X * beta_spread;
  vector[N] eta_centre = X * beta_centre + offsets;
  vector[rows(weight)] weight_y = weight .* y;
  real sum_weight_y = dot_product(weight, y);
}
parameters {
  vector[P] z;
  real z_size;
}
transformed parameters {
  vector[P] beta = beta_centre + beta_spread * z;  // in the units of X
  real<lower=0> size = exp(log_size_centre + log_size_spread * z_size);
  jacobian += log(size);
}
model {
  vector[N] eta = eta_centre + Z * z;  // X * beta + offsets

  // Prior
  real log_det = defer_determinant ? log_det_centre + dot_product(log_det_slope, append_row(z,
      z_size)) : log_det_information(Z, eta, size, weight);
  if (for_intervals) {
    target += 0.5 * log_det;
    target += -2 * log1p(size);
  } else {
    target += log_det;
    target += -2 * log1p(size);
  }

  // Likelihood, up to a constant
  vector[rows(eta)] log1p_term = log1p(exp(eta) / size);
  target += dot_product(weight_y, eta) - size * dot_product(weight, log1p_term) - sum_weight_y
      * log(size) - dot_product(distinct_weight, lbeta(distinct_y + 1, size))
      - dot_product(distinct_weight, log(distinct_y + size)) - dot_product(weight_y, log1p_term);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (report_weights) {
    if (defer_determinant) {
      log_weight += (for_intervals ? 0.5 : 1) * (log_det_information(Z, eta_centre + Z * z, size,
          weight) - (log_det_centre + dot_product(log_det_slope, append_row(z, z_size))));
    }
  }
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      target_new[i] = row_target(eta_new[i]);
      log_weight_new[i] = row_log_weight(eta_new[i], log_target_limit_new[i],
          log_weight_at_mode_new[i]);
    }
  }
}
