// Model: multinomial, with log density -trials*log1p(exp(log_odds1) + exp(log_odds2)) +
// log_odds1*y1 + log_odds2*y2 + loggamma(trials + 1) - loggamma(y1 + 1) - loggamma(y2 + 1) -
// loggamma(y3 + 1).
// Target: mean.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: exact, in closed form.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). The predictive mean is the average of target_value
// over the draws.
functions {
  // Used only for intervals
  real interval_log_prior(real log_odds1, real log_odds2) {
    real exp_term = exp(log_odds1);
    real exp_term_2 = exp(log_odds2);
    real exp_term_3 = exp(2 * log_odds2);
    real exp_term_4 = exp(2 * log_odds1);
    return 0.5 * log(exp_term_4 * exp_term_3 + exp_term_4 * exp_term_2 + exp_term * exp_term_3
        + exp_term * exp_term_2 - exp(2 * log_odds1 + 2 * log_odds2)) - 2 * log(exp_term
        + exp_term_2 + 1);
  }

  // The target
  real target_at(real log_odds1, real log_odds2, data real trials) {
    return trials * exp(log_odds1 - log1p(exp(log_odds1) + exp(log_odds2)));
  }

  // The target
  real target_at_2(real log_odds1, real log_odds2, data real trials) {
    return trials * exp(log_odds2 - log1p(exp(log_odds1) + exp(log_odds2)));
  }

  // The target
  real target_at_3(real log_odds1, real log_odds2, data real trials) {
    return trials * exp(-log1p(exp(log_odds1) + exp(log_odds2)));
  }
}
data {
  real n;  // number of observations
  real sum_y1;  // sum of y1
  real sum_y2;  // sum of y2
  real trials;
  // The sampler works on z, where the posterior is near a standard normal
  vector[2] centre;
  matrix[2, 2] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
}
parameters {
  vector[2] z;
}
transformed parameters {
  real log_odds1;
  real log_odds2;
  {
    vector[2] free = centre + spread * z;
    log_odds1 = free[1];
    log_odds2 = free[2];
  }
  real lprior = for_intervals ? interval_log_prior(log_odds1, log_odds2) : 0;
}
model {
  // Prior
  target += lprior;

  // Likelihood, up to a constant
  target += log_odds1 * sum_y1 + log_odds2 * sum_y2 - trials * log1p(exp(log_odds1)
      + exp(log_odds2)) * n;
}
generated quantities {
  vector[3] target_value = [target_at(log_odds1, log_odds2, trials), target_at_2(log_odds1,
      log_odds2, trials), target_at_3(log_odds1, log_odds2, trials)]';
}
