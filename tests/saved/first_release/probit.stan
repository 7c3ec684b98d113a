// Model: bernoulli regression with the probit link, and log density y*(-log_Phi(-eta) +
// log_Phi(eta)) + log_Phi(-eta).
// Target: mean.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: Jeffreys' prior, reweighted for each row by a local tilt at the MLE, which depends on
// the data, and capped.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). Row i's mean is the average of target_new[i] over the
// draws, weighted by exp(log_weight + log_weight_new[i]).
functions {
  // The log of the normal distribution function. std_normal_lcdf has only an approximate gradient.
  real log_Phi(real x) {
    if (x > -30) {
      return log(0.5 * erfc(-x / sqrt2()));
    }
    real r = inv_square(x);
    return -0.5 * square(x) - log(-x * sqrt(2 * pi())) + log1p(-r * (1 - 3 * r * (1 - 5 * r * (1 - 7
        * r))));
  }

  vector log_Phi(vector x) {
    if (min(x) > -30) {
      return log(0.5 * erfc(x * -sqrt(0.5)));
    }
    vector[rows(x)] values;
    for (i in 1:rows(x)) {
      values[i] = log_Phi(x[i]);
    }
    return values;
  }

  // log det(X'WX), up to a constant
  real log_det_information(data matrix Z, vector eta, data vector weight) {
    return log_determinant(Z' * diag_pre_multiply(0.5 * weight .* (exp(-square(eta) - log_Phi(-eta))
        + exp(-square(eta) - log_Phi(eta))) / pi(), Z));
  }

  // The target for one row
  real row_target(real eta) {
    return Phi(eta);
  }

  // The factor of the prior that belongs to one row
  real row_log_weight(real eta, data real log_weight_at_mode, data real target_at_mle,
      data real tilt_strength, data real tilt_width) {
    return fmin(-log_weight_at_mode - tilt_strength * tanh((Phi(eta) - target_at_mle) / tilt_width),
        3);
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  // The sampler works on z, where the posterior is near a standard normal
  vector[P] beta_centre;
  matrix[P, P] beta_spread;
  // For large data the sampler uses the tangent of log det(X'WX), and log_weight holds the rest
  int<lower=0, upper=1> defer_determinant;
  real log_det_centre;
  vector[P] log_det_slope;
  int<lower=0, upper=1> report_weights;  // 0 leaves log_weight to the caller
  int<lower=0> N_new;  // rows to predict
  matrix[N_new, P] X_new;
  vector[N_new] offset_new;
  vector[N_new] log_weight_at_mode_new;  // the uncapped log weight at the base posterior's mode
  vector[N_new] target_at_mle_new;  // the target at the MLE
  // R / sqrt(V) at the MLE, where R is the base prior's matching error
  vector[N_new] tilt_strength_new;
  vector[N_new] tilt_width_new;  // sqrt(V), where V is n times the plug-in's variance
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
  vector[rows(eta)] log_Phi_term = log_Phi(-eta);
  target += dot_product(weight, log_Phi_term) + dot_product(weight_y, log_Phi(eta))
      - dot_product(weight_y, log_Phi_term);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (report_weights) {
    if (defer_determinant) {
      log_weight += 0.5 * (log_det_information(Z, eta_centre + Z * z, weight) - (log_det_centre
          + dot_product(log_det_slope, z)));
    }
  }
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      target_new[i] = row_target(eta_new[i]);
      log_weight_new[i] = row_log_weight(eta_new[i], log_weight_at_mode_new[i],
          target_at_mle_new[i], tilt_strength_new[i], tilt_width_new[i]);
    }
  }
}
