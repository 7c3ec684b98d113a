// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Model: y ~ weibull(shape, exp(eta)), where eta = X * beta + offsets. Some rows may be censored or
// truncated.
// Target: mean of each row.
// Solution: the prior that is flat on the link scales, reweighted for each row by a local tilt at
// the MLE, which depends on the data, and capped.
// Result: row i's mean is the average of target_new[i], weighted by exp(log_weight +
// log_weight_new[i]).
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The factor of the prior that belongs to one row. The cap keeps it, and the row's mean, finite.
  real row_log_weight(real eta, real shape, data real log_target_limit,
      data real log_weight_at_mode, data real tilt_origin, data real tilt_slope) {
    real lgamma_shape = lgamma(1 + 1 / shape);
    return fmin(-log_weight_at_mode - tilt_slope * (eta + lgamma_shape - tilt_origin),
        3 - fmax(0, eta + lgamma_shape - log_target_limit));
  }

  // Half an event: Jeffreys' prior for the chance of passing the bound y
  real log_half_events(vector eta, real shape, data vector weight, data vector y) {
    vector[rows(eta)] part = shape * (log(y) - eta);
    return dot_product(weight, (shape - 1) * (log(y) - eta) + log(shape) - eta
        - 0.5 * log_inv_cloglog(part) - 0.5 * exp(part));
  }

  // y ~ weibull(shape, exp(eta)), up to a constant, with row i counted weight[i] times
  real weighted_exact_lpdf(data vector y, vector eta, real shape, data vector weight) {
    return dot_product(weight, (shape - 1) * (log(y) - eta) + log(shape) - eta
        - exp(shape * (log(y) - eta)));
  }

  // The log chance that y is above low, with row i counted weight[i] times
  real log_chance_above(vector eta, real shape, data vector low, data vector weight) {
    return dot_product(weight, -exp(shape * (log(low) - eta)));
  }

  // The target for one row
  real row_target(real eta, real shape) {
    return exp(eta) * tgamma(1 + 1 / shape);
  }

  // A weak prior for a predictor that may run to infinity: sech((eta - centre) / (2 * spread)),
  // to a power that the rows share. `anchor` holds that power, the centre and the spread.
  real log_anchor(vector eta, data vector weight, data vector anchor) {
    if (anchor[1] == 0) return 0;
    vector[rows(eta)] u = abs(eta - anchor[2]) / anchor[3];
    return -anchor[1] * dot_product(weight, u / 2 + log(1 + exp(-u))) / sum(weight);
  }

  real log_inv_cloglog(real x) {  // log(1 - exp(-exp(x))), which is x where exp(x) would underflow
    return log1m_exp(-exp(fmax(fmin(x, 30), -36))) + fmin(x + 36, 0);
  }

  // log(1 - exp(-exp(x))), which is x where exp(x) would underflow
  vector log_inv_cloglog(vector x) {
    return log1m_exp(-exp(fmax(fmin(x, 30), -36))) + fmin(x + 36, 0);
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  vector[N] low;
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
  array[2] vector[3] anchors;  // for each predictor
  int<lower=0> N_loose;  // rows of a level that is censored throughout, on one side
  array[N_loose] int loose_rows;
  vector[N] half_event_share;  // sums to 1 over each such level
  int<lower=0> N_above;  // rows known only to be above low
  array[N_above] int above_rows;
  int<lower=0> N_exact;  // rows that are not censored
  array[N_exact] int exact_rows;
  int<lower=0> N_new;  // rows to predict
  matrix[N_new, P] X_new;
  vector[N_new] offset_new;
  vector[N_new] log_target_limit_new;  // past this log size of the target, the cap falls in step
  vector[N_new] log_weight_at_mode_new;  // the uncapped log weight at the base posterior's mode
  // where the tilt is 0: the target at the base posterior's mode, on the tilt's scale
  vector[N_new] tilt_origin_new;
  vector[N_new] tilt_slope_new;  // what cancels the base prior's matching error at the MLE
}
parameters {
  vector[D] z;
}
transformed parameters {
  vector[D] free = centre + spread * z;  // on the link scales
  vector[P] beta = segment(free, 1, P);
  real shape = exp(free[P + 1]);
}
model {
  vector[N] eta;
  if (P_sparse == 0) eta = X * beta + offsets;
  else eta = to_matrix(X_sparse .* beta[sparse_columns], N, P_sparse) * ones_vector(P_sparse)
      + offsets;

  // Prior
  // Flat on the link scales
  target += log_anchor(eta, weight, anchors[1]);
  target += log_anchor(segment(free, P + 1, 1), [1.0]', anchors[2]);
  target += log_half_events(eta[loose_rows], shape, half_event_share[loose_rows], y[loose_rows]);

  // Likelihood
  y[exact_rows] ~ weighted_exact(eta[exact_rows], shape, weight[exact_rows]);
  target += log_chance_above(eta[above_rows], shape, low[above_rows], weight[above_rows]);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      log_weight_new[i] = row_log_weight(eta_new[i], shape, log_target_limit_new[i],
          log_weight_at_mode_new[i], tilt_origin_new[i], tilt_slope_new[i]);
      target_new[i] = row_target(eta_new[i], shape);
    }
  }
}
