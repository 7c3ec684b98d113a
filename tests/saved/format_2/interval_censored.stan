// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y ~ lognormal(eta, sigma / sqrt(v)), where eta = X * beta + offsets. Some rows may be
// censored or truncated.
// Target: mean of each row.
// Solution: flat in the coefficients, times exp((-coefficient_count - 3)*log(sigma)), reweighted
// for each row by a local tilt at the MLE, which depends on the data, and capped.
// Result: row i's mean is the average of target_new[i], weighted by exp(log_weight +
// log_weight_new[i]).
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The factor of the prior that belongs to one row. The cap keeps it, and the row's mean, finite.
  real row_log_weight(real eta, real sigma, data real log_target_limit,
      data real log_weight_at_mode, data real tilt_origin, data real tilt_slope) {
    return fmin(-log_weight_at_mode - tilt_slope * (eta + 0.5 * square(sigma) - tilt_origin),
        3 - fmax(0, eta + 0.5 * square(sigma) - log_target_limit));
  }

  // Half an event: Jeffreys' prior for the chance of passing the bound y
  real log_half_events(vector eta, real sigma, data vector v, data vector weight, data vector y) {
    vector[rows(y)] log_y = log(y);
    return dot_product(weight, 0.5 * log(v) - 0.5 * v .* square(log_y - eta) / square(sigma)
        - 0.5 * log_Phi(-sqrt(v) .* (eta - log_y) / sigma)
        - 0.5 * log_Phi(sqrt(v) .* (eta - log_y) / sigma) - log_y - log(sigma) - 0.5 * log(pi())
        - 0.5 * log(2));
  }

  // y ~ lognormal(eta, sigma / sqrt(v)), up to a constant, with row i counted weight[i] times
  real weighted_exact_lpdf(data vector y, vector eta, real sigma, data vector v,
      data vector weight) {
    return dot_product(weight, -0.5 * v .* square(log(y) - eta) / square(sigma) - log(sigma));
  }

  // The log chance that y is above low, with row i counted weight[i] times
  real log_chance_above(vector eta, real sigma, data vector low, data vector v,
      data vector weight) {
    return dot_product(weight, log_Phi(sqrt(v) .* (eta - log(low)) / sigma));
  }

  // The log chance that y is at most high, with row i counted weight[i] times
  real log_chance_below(vector eta, real sigma, data vector high, data vector v,
      data vector weight) {
    return dot_product(weight, log_Phi(-sqrt(v) .* (eta - log(high)) / sigma));
  }

  // The log chance that y is above low and at most high, with row i counted weight[i] times
  real log_chance_between(vector eta, real sigma, data vector high, data vector low, data vector v,
      data vector weight) {
    vector[rows(eta)] part = log_Phi(fmax(sqrt(v) .* (eta - log(low)) / sigma, -1000000));
    vector[rows(eta)] part_2 = log_Phi(fmax(-sqrt(v) .* (eta - log(high)) / sigma, -1000000));
    return dot_product(weight, log1m_exp(log_Phi(fmax(sqrt(v) .* (eta - log(high)) / sigma,
        -1000000)) + log_Phi(fmax(-sqrt(v) .* (eta - log(low)) / sigma, -1000000)) - part_2 - part)
        + part_2 + part);
  }

  // The target for one row
  real row_target(real eta, real sigma) {
    return exp(eta + 0.5 * square(sigma));
  }

  // A weak prior for a predictor that may run to infinity: sech((eta - centre) / (2 * spread)),
  // to a power that the rows share. `anchor` holds that power, the centre and the spread.
  real log_anchor(vector eta, data vector weight, data vector anchor) {
    if (anchor[1] == 0) return 0;
    vector[rows(eta)] u = abs(eta - anchor[2]) / anchor[3];
    return -anchor[1] * dot_product(weight, u / 2 + log(1 + exp(-u))) / sum(weight);
  }

  // The log of the normal distribution function; std_normal_lcdf has only an approximate gradient.
  // Below -37, where erfc underflows, a continued fraction carries it on.
  real log_Phi(real x) {
    real far = fmin(x, -37);
    real beyond = 0.5 * (square(far) - square(37))
        + log((far + inv(far + 2 / far)) / -(37 + inv(37 + 2.0 / 37)));
    return log(0.5 * erfc(fmax(x, -37) * -sqrt(0.5))) - beyond;
  }

  vector log_Phi(vector x) {
    vector[rows(x)] far = fmin(x, -37);
    vector[rows(x)] beyond = 0.5 * (square(far) - square(37))
        + log((far + inv(far + 2 ./ far)) / -(37 + inv(37 + 2.0 / 37)));
    return log(0.5 * erfc(fmax(x, -37) * -sqrt(0.5))) - beyond;
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  real coefficient_count;  // the number of coefficients
  vector[N] high;
  vector[N] low;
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
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
  array[2] vector[3] anchors;  // for each predictor
  int<lower=0> N_loose;  // rows of a level that is censored throughout, on one side
  array[N_loose] int loose_rows;
  vector[N] half_event_share;  // sums to 1 over each such level
  int<lower=0> N_above;  // rows known only to be above low
  array[N_above] int above_rows;
  int<lower=0> N_below;  // rows known only to be at most high
  array[N_below] int below_rows;
  int<lower=0> N_between;  // rows known only to be above low and at most high
  array[N_between] int between_rows;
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
  real sigma = exp(free[P + 1]);
}
model {
  vector[N] eta;
  if (P_sparse == 0) eta = X * beta + offsets;
  else eta = to_matrix(X_sparse .* beta[sparse_columns], N, P_sparse) * ones_vector(P_sparse)
      + offsets;

  // Prior
  if (for_intervals) {
    // Flat on the link scales
  } else {
    target += (-coefficient_count - 3) * log(sigma) + log(sigma);  // on the link scales
  }
  target += log_anchor(eta, weight, anchors[1]);
  target += log_anchor(segment(free, P + 1, 1), [1.0]', anchors[2]);
  target += log_half_events(eta[loose_rows], sigma, v[loose_rows], half_event_share[loose_rows],
      y[loose_rows]);

  // Likelihood
  y[exact_rows] ~ weighted_exact(eta[exact_rows], sigma, v[exact_rows], weight[exact_rows]);
  target += log_chance_above(eta[above_rows], sigma, low[above_rows], v[above_rows],
      weight[above_rows]);
  target += log_chance_below(eta[below_rows], sigma, high[below_rows], v[below_rows],
      weight[below_rows]);
  target += log_chance_between(eta[between_rows], sigma, high[between_rows], low[between_rows],
      v[between_rows], weight[between_rows]);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      log_weight_new[i] = row_log_weight(eta_new[i], sigma, log_target_limit_new[i],
          log_weight_at_mode_new[i], tilt_origin_new[i], tilt_slope_new[i]);
      target_new[i] = row_target(eta_new[i], sigma);
    }
  }
}
