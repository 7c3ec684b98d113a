// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Model: y ~ gamma(v * shape, v * eta * shape), where eta = X * beta + offsets.
// Target: mean of each row.
// Solution: Jeffreys' prior, reweighted for each row in closed form, and capped.
// Result: row i's mean is the average of target_new[i], weighted by exp(log_weight +
// log_weight_new[i]).
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The factor of the prior that belongs to one row. The cap keeps it, and the row's mean, finite.
  real row_log_weight(real eta, real log_det, data real log_target_limit,
      data real log_weight_at_mode) {
    real log_eta = log(eta);
    return fmin((eta > 0 ? 0.5 * log_det + 2 * log_eta : negative_infinity()) - log_weight_at_mode,
        3 - fmax(0, -log_target_limit - log_eta));
  }

  // log det(X'WX), the information's determinant, up to a constant
  real log_det_information(data matrix Z, vector eta, data vector v, data vector weight) {
    vector[rows(Z)] W = v .* weight ./ square(eta);
    return log_determinant(Z' * (rep_matrix(W, cols(Z)) .* Z));
  }

  // y ~ gamma(v * shape, v * eta * shape), up to a constant, with row i counted weight[i] times
  real weighted_gamma_lpdf(data vector y, vector eta, real shape, data vector distinct_v,
      data vector distinct_weight, data vector v, data vector weight) {
    return shape * log(shape) * dot_product(weight, v) + shape * dot_product(weight, v .* log(v))
        + shape * dot_product(weight, v .* log(y)) + shape * dot_product(v .* weight, log(eta))
        - shape * dot_product(v .* weight .* y, eta)
        - dot_product(distinct_weight, lgamma(shape * distinct_v));
  }

  // The target for one row
  real row_target(real eta) {
    return (eta > 0 ? 1 / eta : positive_infinity());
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
  vector[N] v;  // variance weights: each y averages this many observations
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  int<lower=1> D;  // parameters in all
  // Stan samples z, which is near a standard normal
  vector[D] centre;
  matrix[D, D] spread;
  // Where many levels leave X mostly 0, an unedited program is also given its other entries
  int<lower=0> P_sparse;  // entries kept from each row, or 0 to use X itself
  vector[N * P_sparse] X_sparse;
  array[N * P_sparse] int sparse_columns;
  // For large data the sampler uses the tangent of log det(X'WX), and log_weight holds the rest
  int<lower=0, upper=1> defer_determinant;
  real log_det_centre;
  vector[P] log_det_slope;
  int<lower=0, upper=N> N_bend;  // N if rare levels bend that tangent, and otherwise 0
  vector[N_bend] log_det_bend;  // each row's share of the bend
  int<lower=0> N_new;  // rows to predict
  matrix[N_new, P] X_new;
  vector[N_new] offset_new;
  int<lower=0, upper=1> report_weights;  // 0 leaves log_weight to the caller
  vector[N_new] log_target_limit_new;  // past this log size of the target, the cap falls in step
  vector[N_new] log_weight_at_mode_new;  // the uncapped log weight at the base posterior's mode
}
transformed data {
  matrix[N, P] Z = X * spread[:P, :P];
}
parameters {
  vector[D] z;
}
transformed parameters {
  vector[D] free = centre + spread * z;  // on the link scales
  vector[P] beta = segment(free, 1, P);
  real shape = exp(free[P + 1]);
  real log_det_tangent = log_det_centre + dot_product(log_det_slope, z[:P]);
}
model {
  vector[N] eta;
  if (P_sparse == 0) eta = X * beta + offsets;
  else eta = to_matrix(X_sparse .* beta[sparse_columns], N, P_sparse) * ones_vector(P_sparse)
      + offsets;
  if (min(eta) <= 0) reject("this link needs a positive linear predictor");

  // Prior
  real log_det = defer_determinant ? log_det_tangent : log_det_information(Z, eta, v, weight);
  if (N_bend > 0) log_det += dot_product(log_det_bend, log(v) - 2 * log(eta));
  target += 0.5 * log_det;  // on the link scales

  // Likelihood
  y ~ weighted_gamma(eta, shape, distinct_v, distinct_weight, v, weight);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (report_weights) {
    if (defer_determinant) {
      vector[N] eta = X * beta + offsets;
      log_weight += 0.5 * (log_det_information(Z, eta, v, weight) - log_det_tangent);
      if (N_bend > 0) log_weight -= 0.5 * (dot_product(log_det_bend, log(v) - 2 * log(eta)));
    }
  }
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    real log_det = log_det_information(Z, X * beta + offsets, v, weight);
    for (i in 1:N_new) {
      log_weight_new[i] = row_log_weight(eta_new[i], log_det, log_target_limit_new[i],
          log_weight_at_mode_new[i]);
      target_new[i] = row_target(eta_new[i]);
    }
  }
}
