// Model: bernoulli regression with the logit link, and log density eta*y - log1p_exp(eta).
// Target: mean, averaged over the covariates.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: Jeffreys' prior, with a local tilt at the MLE, which depends on the data.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). Row i's mean is the average of target_new[i] over the
// draws, weighted by exp(log_weight + log_weight_new[i]). The overall mean is that of target_value,
// weighted by exp(log_weight).
functions {
  // log det(X'WX), up to a constant
  real log_det_information(data matrix Z, vector eta, data vector weight) {
    return log_determinant(Z' * diag_pre_multiply(weight .* inv_logit(-eta) .* inv_logit(eta), Z));
  }

  // The factor of the prior that matches the overall target
  real target_log_weight(real log_size, real value, data real log_target_limit,
      data real log_weight_at_mode, data real target_at_mle, data real target_power,
      data real tilt_strength, data real tilt_width) {
    return fmin(-log_weight_at_mode - target_power * log_size - tilt_strength * tanh((value
        - target_at_mle) / tilt_width), 3 - fmax(0, log_size - log_target_limit));
  }

  // The target for one row
  real row_target(real eta) {
    return inv_logit(eta);
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  real log_target_limit;  // past this log size of the target, the cap falls in step
  real log_weight_at_mode;  // the uncapped log weight at the base posterior's mode
  real target_at_mle;  // the target at the MLE
  real target_power;  // the base prior is divided by the target to this power
  real tilt_strength;  // R / sqrt(V) at the MLE, where R is the base prior's matching error
  real tilt_width;  // sqrt(V), where V is n times the plug-in's variance
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  // The sampler works on z, where the posterior is near a standard normal
  vector[P] beta_centre;
  matrix[P, P] beta_spread;
  // For large data the sampler uses the tangent of log det(X'WX), and log_weight holds the rest
  int<lower=0, upper=1> defer_determinant;
  real log_det_centre;
  vector[P] log_det_slope;
  int<lower=0> N_points;  // what the target is averaged over
  matrix[N_points, P] X_points;
  vector[N_points] offset_points;
  vector[N_points] point_weight;
  int<lower=0, upper=1> report_weights;  // 0 leaves log_weight to the caller
  int<lower=0> N_new;  // rows to predict
  matrix[N_new, P] X_new;
  vector[N_new] offset_new;
}
transformed data {
  matrix[N, P] Z = X * beta_spread;
  vector[N] eta_centre = X * beta_centre + offsets;
  vector[rows(weight)] weight_y = weight .* y;
}
parameters {
  vector[P] z;
}
transformed parameters {
  vector[P] beta = beta_centre + beta_spread * z;  // in the units of X
}
model {
  vector[N] eta = eta_centre + Z * z;  // X * beta + offsets

  // Prior
  real log_det = defer_determinant ? log_det_centre + dot_product(log_det_slope, z)
      : log_det_information(Z, eta, weight);
  target += 0.5 * log_det;

  // Likelihood, up to a constant
  target += dot_product(weight_y, eta) - dot_product(weight, log1p_exp(eta));
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  real target_value = not_a_number();
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (report_weights) {
    if (defer_determinant) {
      log_weight += 0.5 * (log_det_information(Z, eta_centre + Z * z, weight) - (log_det_centre
          + dot_product(log_det_slope, z)));
    }
    vector[N_points] eta_points = X_points * beta + offset_points;
    target_value = dot_product(point_weight, inv_logit(eta_points));
    log_weight += target_log_weight(log(abs(target_value)), target_value, log_target_limit,
        log_weight_at_mode, target_at_mle, target_power, tilt_strength, tilt_width);
  }
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      target_new[i] = row_target(eta_new[i]);
    }
  }
}
