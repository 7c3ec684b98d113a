// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y ~ categorical_logit(X * beta), against level 1.
// Target: mean of each row.
// Solution: the prior that is flat on the link scales, reweighted for each row and level by a local
// tilt at the MLE, which depends on the data, and capped.
// Result: row i's mean is the average of target_new[i], weighted by exp(log_weight +
// log_weight_new[i]). Then a row's chances are divided by their sum.
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The factor of the prior that belongs to one row. The cap keeps it, and the row's mean, finite.
  real row_log_weight(real value, data real log_weight_at_mode, data real tilt_origin,
      data real tilt_slope) {
    return fmin(-log_weight_at_mode - tilt_slope
        * (fmax(-700, fmin(log(value) - log(1 - value), 700)) - tilt_origin), 3);
  }

  // y[i] ~ categorical_logit(append_row(0, eta[i]')), with row i counted weight[i] times
  real weighted_categorical_lpmf(data array[] int y, matrix eta, data vector weight) {
    matrix[rows(eta), cols(eta)] counts;
    for (i in 1:rows(eta)) {
      for (j in 1:cols(eta)) {
        counts[i, j] = (y[i] == j + 1) * weight[i];
      }
    }
    return sum(counts .* eta) - dot_product(weight, log1p(exp(eta) * rep_vector(1, cols(eta))));
  }

  // The target for one row
  real row_target(real value) {
    return value;
  }

  // A weak prior for a predictor that may run to infinity: sech((eta - centre) / (2 * spread)),
  // to a power that the rows share. `anchor` holds that power, the centre and the spread.
  real log_anchor(vector eta, data vector weight, data vector anchor) {
    if (anchor[1] == 0) return 0;
    vector[rows(eta)] u = abs(eta - anchor[2]) / anchor[3];
    return -anchor[1] * dot_product(weight, u / 2 + log(1 + exp(-u))) / sum(weight);
  }
}
data {
  int<lower=1> N;
  int<lower=0> P;
  int<lower=2> J;  // levels
  matrix[N, P] X;
  array[N] int<lower=1, upper=J> y;
  vector[N] weight;  // how many observations each row stands for
  int<lower=1> D;  // parameters in all
  // Stan samples z, which is near a standard normal
  vector[D] centre;
  matrix[D, D] spread;
  array[J - 1] vector[3] anchors;  // for each predictor
  int<lower=0> N_new;  // pairs of a row and a level to predict
  matrix[N_new, P] X_new;
  array[N_new] int<lower=1, upper=J> level_new;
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
  matrix[P, J - 1] beta = to_matrix(free, P, J - 1);
}
model {
  matrix[N, J - 1] eta = X * beta;

  // Prior
  // Flat in beta
  for (j in 1:(J - 1)) {
    target += log_anchor(eta[:, j], weight, anchors[j]);
  }

  // Likelihood
  y ~ weighted_categorical(eta, weight);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  for (i in 1:N_new) {
    vector[J] chances = softmax(append_row(0, (X_new[i] * beta)'));
    real chance = chances[level_new[i]];
    log_weight_new[i] = row_log_weight(chance, log_weight_at_mode_new[i], tilt_origin_new[i],
        tilt_slope_new[i]);
    target_new[i] = row_target(chance);
  }
}
