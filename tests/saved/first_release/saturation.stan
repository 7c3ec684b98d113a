// Model: custom, with log density -log(sigma) - log(pi)/2 - log(2)/2 - (-top*x/(half + x) +
// y)**2/(2*sigma**2).
// Target: mean.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: Jeffreys' prior, reweighted for each row by a local tilt at the MLE, which depends on
// the data.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). Row i's mean is the average of target_new[i], weighted
// by exp(log_weight_new[i]).
functions {
  // Up to a constant
  real log_prior(real half_2, real sigma, real top, data real n, data vector weight,
      data vector x) {
    real part = -top * dot_product(weight, square(x) ./ pow(x + half_2, 3)) / (square(sigma) * n);
    return 0.5 * log_determinant([[dot_product(weight, square(x) ./ square(x + half_2))
        / (square(sigma) * n), part], [part, square(top) * dot_product(weight, square(x) ./ pow(x
        + half_2, 4)) / (square(sigma) * n)]]) - log(sigma);
  }

  // Used only for intervals
  real interval_log_prior(real half_2, real sigma, real top, data real n, data vector weight,
      data vector x) {
    real part_2 = -top * dot_product(weight, square(x) ./ pow(x + half_2, 3)) / (square(sigma) * n);
    return log(sigma) + 0.5 * log_determinant([[dot_product(weight, square(x) ./ square(x + half_2))
        / (square(sigma) * n), part_2], [part_2, square(top) * dot_product(weight, square(x)
        ./ pow(x + half_2, 4)) / (square(sigma) * n)]]);
  }

  // The target for one row
  real row_target(real half_2, real top, real x_value) {
    return top * x_value / (half_2 + x_value);
  }

  // The factor of the prior that belongs to one row
  real row_log_weight(real half_2, real top, real x_value, data real log_target_limit,
      data real log_weight_at_mode, data real target_at_mle, data real tilt_strength,
      data real tilt_width) {
    return fmin(-log_weight_at_mode - tilt_strength * tanh((top * x_value / (half_2 + x_value)
        - target_at_mle) / tilt_width), 3 - fmax(0, log(top) + log(abs(x_value)) - log_target_limit
        - log(abs(half_2 + x_value))));
  }
}
data {
  int<lower=0> N;
  real n;  // number of observations
  vector[N] weight;  // how many observations each row stands for
  vector[N] x;
  vector[N] y;
  // The sampler works on z, where the posterior is near a standard normal
  vector[3] centre;
  matrix[3, 3] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
  int<lower=0> N_new;  // rows to predict
  vector[N_new] x_new;
  vector[N_new] log_target_limit_new;  // past this log size of the target, the cap falls in step
  vector[N_new] log_weight_at_mode_new;  // the uncapped log weight at the base posterior's mode
  vector[N_new] target_at_mle_new;  // the target at the MLE
  // R / sqrt(V) at the MLE, where R is the base prior's matching error
  vector[N_new] tilt_strength_new;
  vector[N_new] tilt_width_new;  // sqrt(V), where V is n times the plug-in's variance
}
parameters {
  vector[3] z;
}
transformed parameters {
  real<lower=0> top;
  real<lower=0> half_2;
  real<lower=0> sigma;
  {
    vector[3] free = centre + spread * z;
    top = exp(free[1]);
    half_2 = exp(free[2]);
    sigma = exp(free[3]);
    jacobian += free[2] + free[3] + free[1];
  }
  real lprior = for_intervals ? interval_log_prior(half_2, sigma, top, n, weight, x)
      : log_prior(half_2, sigma, top, n, weight, x);
}
model {
  // Prior
  target += lprior;

  // Likelihood, up to a constant
  target += -log(sigma) * n - 0.5 * dot_product(weight, square(y - top * x ./ (x + half_2)))
      / square(sigma);
}
generated quantities {
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  for (i in 1:N_new) {
    target_new[i] = row_target(half_2, top, x_new[i]);
    log_weight_new[i] = row_log_weight(half_2, top, x_new[i], log_target_limit_new[i],
        log_weight_at_mode_new[i], target_at_mle_new[i], tilt_strength_new[i], tilt_width_new[i]);
  }
}
