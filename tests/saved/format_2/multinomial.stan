// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y has the log density lgamma(trials + 1) - lgamma(y1 + 1) - lgamma(y2 + 1) - lgamma(y3 +
// 1) + y1*log_odds1 + y2*log_odds2 - trials*log1p(exp(log_odds1) + exp(log_odds2)).
// Target: mean.
// Solution: exact, in closed form.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan. Edit it, then call model.fit(data, stan_file=path), or give it to CmdStan
// with model.stan_data(data, newdata).
functions {
  // The prior behind the intervals
  real interval_log_prior(real log_odds1, real log_odds2) {
    real exp_log_odds1 = exp(log_odds1);
    real exp_log_odds2 = exp(log_odds2);
    real exp_log_odds2_2 = exp(2 * log_odds2);
    real exp_log_odds1_2 = exp(2 * log_odds1);
    return 0.5 * log(exp_log_odds1_2 * exp_log_odds2_2 + exp_log_odds1_2 * exp_log_odds2
        + exp_log_odds1 * exp_log_odds2_2 + exp_log_odds1 * exp_log_odds2
        - exp(2 * log_odds1 + 2 * log_odds2)) - 2 * log(exp_log_odds1 + exp_log_odds2 + 1);
  }

  // y has the log density lgamma(trials + 1) - lgamma(y1 + 1) - lgamma(y2 + 1) - lgamma(y3 + 1) +
  // y1*log_odds1 + y2*log_odds2 - trials*log1p(exp(log_odds1) + exp(log_odds2)), up to a constant,
  // from sufficient statistics
  real multinomial_log_likelihood(real log_odds1, real log_odds2, data real n, data real sum_y1,
      data real sum_y2, data real trials) {
    return log_odds1 * sum_y1 + log_odds2 * sum_y2
        - trials * log1p(exp(log_odds1) + exp(log_odds2)) * n;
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
  vector[2] centre;  // Stan samples z, which is near a standard normal
  matrix[2, 2] spread;
  int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals
}
parameters {
  vector[2] z;
}
transformed parameters {
  vector[2] free = centre + spread * z;  // on an unbounded scale
  real log_odds1 = free[1];
  real log_odds2 = free[2];
  real lprior = for_intervals ? interval_log_prior(log_odds1, log_odds2) : 0;
}
model {
  // Prior
  target += lprior;

  // Likelihood
  target += multinomial_log_likelihood(log_odds1, log_odds2, n, sum_y1, sum_y2, trials);
}
generated quantities {
  vector[3] target_value = [target_at(log_odds1, log_odds2, trials),
      target_at_2(log_odds1, log_odds2, trials), target_at_3(log_odds1, log_odds2, trials)]';
}
