// Prior: flat; a flat prior, which promises nothing of the predictive mean.
// Model: y ~ normal(eta, sigma / sqrt(v)), where eta = X * beta + offsets.
// Target: mean of each row.
// Solution: in closed form.
// Result: row i's mean is the average of target_new[i], weighted by exp(log_weight +
// log_weight_new[i]).
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // y ~ normal(eta, sigma / sqrt(v)), up to a constant
  real normal_log_likelihood(real rss, real sigma, data vector weight) {
    return -0.5 * rss / square(sigma) - log(sigma) * sum(weight);
  }

  // The target for one row
  real row_target(real eta) {
    return eta;
  }
}
data {
  int<lower=1> N;
  int<lower=1> P;
  matrix[N, P] X;
  vector[N] offsets;
  vector[N] v;  // variance weights: each y averages this many observations
  vector[N] weight;  // how many observations each row stands for
  vector[N] y;
  int<lower=1> D;  // parameters in all
  // Stan samples z, which is near a standard normal
  vector[D] centre;
  matrix[D, D] spread;
  int<lower=0> N_new;  // rows to predict
  matrix[N_new, P] X_new;
  vector[N_new] offset_new;
}
transformed data {
  matrix[N, P] Z = X * spread[:P, :P];
  vector[N] W = v .* weight;
  vector[N] residual = y - X * centre[:P] - offsets;
  real rss_centre = dot_product(W, square(residual));
  vector[P] rss_slope = -2 * Z' * (W .* residual);
  matrix[P, P] gram = Z' * (rep_matrix(W, P) .* Z);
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
  // Prior
  // Flat on the link scales

  real rss = rss_centre + dot_product(rss_slope + gram * z[:P], z[:P]);  // of X * beta + offsets

  // Likelihood
  target += normal_log_likelihood(rss, sigma, weight);
}
generated quantities {
  real log_weight = 0;  // what the sampler left out of the prior
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  if (N_new > 0) {
    vector[N_new] eta_new = X_new * beta + offset_new;
    for (i in 1:N_new) {
      target_new[i] = row_target(eta_new[i]);
    }
  }
}
