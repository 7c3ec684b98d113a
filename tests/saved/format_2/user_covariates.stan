// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y has the log density -log(2*pi)/2 - log(sigma) - (y - top*x/(half + x))**2/(2*sigma**2).
// Target: mean of each row.
// Solution: Jeffreys' prior, reweighted for each row by a local tilt at the MLE, which depends on
// the data.
// Result: row i's mean is the average of target_new[i], weighted by exp(log_weight_new[i]).
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real half_2, real sigma, real top, data real n, data vector weight,
      data vector x) {
    real part = -top * dot_product(weight, square(x) ./ pow(x + half_2, 3)) / (square(sigma) * n);
    return 0.5 * log_determinant_scaled([[dot_product(weight, square(x) ./ square(x + half_2))
        / (square(sigma) * n), part], [part,
        square(top) * dot_product(weight, square(x) ./ pow(x + half_2, 4)) / (square(sigma) * n)]])
        - log(sigma);
  }

  // The factor of the prior that belongs to one row. The cap keeps it, and the row's mean, finite.
  real row_log_weight(real half_2, real top, real x_value, data real log_target_limit,
      data real log_weight_at_mode, data real tilt_origin, data real tilt_slope) {
    return fmin(-log_weight_at_mode - tilt_slope
        * (top * x_value / (half_2 + x_value) - tilt_origin),
        3 - fmax(0, log(top) + log(abs(x_value)) - log_target_limit - log(abs(half_2 + x_value))));
  }

  // The prior behind the intervals
  real interval_log_prior(real half_2, real sigma, real top, data real n, data vector weight,
      data vector x) {
    real part = -top * dot_product(weight, square(x) ./ pow(x + half_2, 3)) / (square(sigma) * n);
    return log(sigma) + 0.5 * log_determinant_scaled([[dot_product(weight,
        square(x) ./ square(x + half_2)) / (square(sigma) * n), part],
        [part, square(top) * dot_product(weight, square(x) ./ pow(x + half_2, 4))
        / (square(sigma) * n)]]);
  }

  // y has the log density -log(2*pi)/2 - log(sigma) - (y - top*x/(half + x))**2/(2*sigma**2), up to
  // a constant, with row i counted weight[i] times
  real weighted_custom_lpdf(data vector y, real half_2, real sigma, real top, data real n,
      data vector weight, data vector x) {
    return -log(sigma) * n - 0.5 * dot_product(weight, square(y - top * x ./ (x + half_2)))
        / square(sigma);
  }

  // The target for one row
  real row_target(real half_2, real top, real x_value) {
    return top * x_value / (half_2 + x_value);
  }

  // Stan's own takes a matrix whose rows differ greatly in their units for singular, and loses its
  // gradient
  real log_determinant_scaled(matrix entries) {
    vector[rows(entries)] sizes = diagonal(entries);
    return sum(log(sizes)) + log_determinant(quad_form_diag(entries, inv_sqrt(sizes)));
  }
}
data {
  int<lower=0> N;
  real n;  // number of observations
  vector[N] weight;  // how many observations each row stands for
  vector[N] x;
  vector[N] y;
  vector[3] centre;  // Stan samples z, which is near a standard normal
  matrix[3, 3] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
  int<lower=0> N_new;  // rows to predict
  vector[N_new] x_new;
  vector[N_new] log_target_limit_new;  // past this log size of the target, the cap falls in step
  vector[N_new] log_weight_at_mode_new;  // the uncapped log weight at the base posterior's mode
  // where the tilt is 0: the target at the base posterior's mode, on the tilt's scale
  vector[N_new] tilt_origin_new;
  vector[N_new] tilt_slope_new;  // what cancels the base prior's matching error at the MLE
}
parameters {
  vector[3] z;
}
transformed parameters {
  vector[3] free = centre + spread * z;  // on an unbounded scale
  real<lower=0> top = exp(free[1]);
  real<lower=0> half_2 = exp(free[2]);
  real<lower=0> sigma = exp(free[3]);
  real lprior = for_intervals ? interval_log_prior(half_2, sigma, top, n, weight, x)
      : log_prior(half_2, sigma, top, n, weight, x);
}
model {
  // Prior
  target += lprior;
  target += free[2] + free[3] + free[1];  // the Jacobian of that scale

  // Likelihood
  y ~ weighted_custom(half_2, sigma, top, n, weight, x);
}
generated quantities {
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  for (i in 1:N_new) {
    log_weight_new[i] = row_log_weight(half_2, top, x_new[i], log_target_limit_new[i],
        log_weight_at_mode_new[i], tilt_origin_new[i], tilt_slope_new[i]);
    target_new[i] = row_target(half_2, top, x_new[i]);
  }
}
