// Prior: aup; the predictive mean is unbiased, up to o(1/n).
// Model: y ~ weibull(shape, scale). Some rows may be censored or truncated.
// Target: mean.
// Solution: the sample's base prior, with a local tilt at the MLE, which depends on the data.
// Result: the overall mean is the average of target_value, weighted by exp(log_weight).
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The factor of the prior that matches the overall target
  real target_log_weight(real value, data real log_target_limit, data real log_weight_at_mode,
      data real tilt_origin, data real tilt_slope) {
    real log_value = log(value);
    return fmin(-log_weight_at_mode - tilt_slope * (log_value - tilt_origin),
        3 - fmax(0, log_value - log_target_limit));
  }

  // y ~ weibull(shape, scale), up to a constant, with row i counted weight[i] times
  real weighted_weibull_lpdf(data vector y, real scale, real shape, data vector weight) {
    vector[rows(y)] part = log(y) - log(scale);
    return dot_product(weight, (shape - 1) * part + log(shape) - exp(shape * part) - log(scale));
  }

  // The log chance that y is above low, with row i counted weight[i] times
  real log_chance_above(real scale, real shape, data vector low, data vector weight) {
    return dot_product(weight, -exp(shape * (log(low) - log(scale))));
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
  real log_target_limit;  // past this log size of the target, the cap falls in step
  real log_weight_at_mode;  // the uncapped log weight at the base posterior's mode
  // where the tilt is 0: the target at the base posterior's mode, on the tilt's scale
  real tilt_origin;
  real tilt_slope;  // what cancels the base prior's matching error at the MLE
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  int<lower=1> D;  // parameters in all
  // Stan samples z, which is near a standard normal
  vector[D] centre;
  matrix[D, D] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
  array[2] vector[3] anchors;  // for each predictor
  int<lower=0> N_window_above;  // rows that could be seen only if above window_low
  array[N_window_above] int window_above_rows;
  vector[N] window_low, window_high;
  int<lower=0, upper=1> report_weights;  // 0 leaves log_weight to the caller
}
parameters {
  vector[D] z;
}
transformed parameters {
  vector[D] free = centre + spread * z;  // on the link scales
  real scale = exp(free[1]);
  real shape = exp(free[2]);
}
model {
  // Prior
  if (for_intervals) {
    // Flat on the link scales
  } else {
    target += log(shape);  // on the link scales
    target += target_log_weight(scale * tgamma(1 + 1 / shape), log_target_limit, log_weight_at_mode,
        tilt_origin, tilt_slope);
  }
  target += log_anchor(segment(free, 1, 1), [1.0]', anchors[1]);
  target += log_anchor(segment(free, 2, 1), [1.0]', anchors[2]);

  // Likelihood
  y ~ weighted_weibull(scale, shape, weight);
  real log_window = log_chance_above(scale, shape, window_low[window_above_rows],
      weight[window_above_rows]);
  target += -log_window;

  // The prior's factor for the information that truncation takes away
  real hidden = fmax(-log_window / sum(weight), 0);
  target += -8 * log1p(4 * sqrt(hidden + 1e-30) / 5);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  real target_value = not_a_number();
  if (report_weights) {
    target_value = scale * tgamma(1 + 1 / shape);
    if (for_intervals) log_weight += target_log_weight(target_value, log_target_limit,
        log_weight_at_mode, tilt_origin, tilt_slope);
  }
}
