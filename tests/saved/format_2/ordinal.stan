// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Model: y ~ ordered_logistic(X * beta + offsets, cuts).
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

  // y ~ ordered_logistic(eta, cuts), with row i counted weight[i] times
  real weighted_ordered_lpmf(data array[] int y, vector eta, vector cuts, data vector weight) {
    int J = rows(cuts) + 1;
    vector[J + 1] edges = append_row(append_row(cuts[1] - 1000, cuts), cuts[J - 1] + 1000);
    // An upper level is measured from above, where its tail keeps its precision
    array[size(y)] int outer, inner;
    vector[size(y)] side;
    for (i in 1:size(y)) {
      side[i] = 2 * y[i] > J + 1 ? -1 : 1;
      inner[i] = 2 * y[i] > J + 1 ? y[i] : y[i] + 1;
      outer[i] = 2 * y[i] > J + 1 ? y[i] + 1 : y[i];
    }
    vector[size(y)] within = -softplus(-side .* (edges[inner] - eta));
    vector[size(y)] beyond = -softplus(-side .* (edges[outer] - eta));
    return dot_product(weight, within + log(-expm1(beyond - within)));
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

  // log1p_exp, in steps that run on whole vectors, and so faster
  vector softplus(vector x) {
    vector[rows(x)] magnitude = abs(x);
    return 0.5 * (x + magnitude) + log1p(exp(-magnitude));
  }
}
data {
  int<lower=1> N;
  int<lower=0> P;
  int<lower=2> J;  // levels
  matrix[N, P] X;
  array[N] int<lower=1, upper=J> y;
  vector[N] offsets;
  vector[N] weight;  // how many observations each row stands for
  int<lower=1> D;  // parameters in all
  // Stan samples z, which is near a standard normal
  vector[D] centre;
  matrix[D, D] spread;
  array[J - 1] vector[3] anchors;  // for each predictor
  int<lower=0> N_new;  // pairs of a row and a level to predict
  matrix[N_new, P] X_new;
  array[N_new] int<lower=1, upper=J> level_new;
  vector[N_new] offset_new;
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
  vector[P] beta = head(free, P);
  vector[J - 1] cuts = cumulative_sum(append_row(free[P + 1], exp(tail(free, J - 2))));
}
model {
  vector[N] eta = X * beta + offsets;

  // Prior
  target += sum(tail(free, J - 2));  // flat in the cuts, and not in their log gaps
  for (j in 1:(J - 1)) {
    target += log_anchor(cuts[j] - eta, weight, anchors[j]);
  }

  // Likelihood
  y ~ weighted_ordered(eta, cuts, weight);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  for (i in 1:N_new) {
    vector[J + 1] below = append_row(append_row(0,
        inv_logit(cuts - X_new[i] * beta - offset_new[i])), 1);
    real chance = below[level_new[i] + 1] - below[level_new[i]];
    log_weight_new[i] = row_log_weight(chance, log_weight_at_mode_new[i], tilt_origin_new[i],
        tilt_slope_new[i]);
    target_new[i] = row_target(chance);
  }
}
