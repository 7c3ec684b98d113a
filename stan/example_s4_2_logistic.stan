// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Model: y ~ bernoulli(inv_logit(theta * x)).
// Target: mean, averaged over the covariates.
// Solution: exact, by inner quadrature and an outer ODE.
// Result: the predictive mean is the average of target_value over the draws.
// Written by pmmstan 0.3.0. Edit it, then call model.fit(data, stan_file=path), or give it to
// CmdStan with model.stan_data(data, newdata).
functions {
  // The prior, up to a constant
  real log_prior(real theta, data real anchor, data array[] real x_law) {
    return outer_integral(theta, anchor, x_law) - 0.5 * log(abs(target_slope(theta, x_law)));
  }

  // The outer integral, from anchor to theta, as an ODE solve
  real outer_integral(real theta, data real anchor, data array[] real x_law) {
    real span = theta - anchor;
    if (abs(span) < 1e-12) return 0;  // the solver needs two times that differ
    return (span > 0 ? 1 : -1) * ode_rk45_tol(outer_integral_rate, [0]', fmin(anchor, theta),
        {fmax(anchor, theta)}, 1e-9, 1e-9, 2000, anchor, x_law)[1, 1];
  }

  vector outer_integral_rate(real time, vector state, data real anchor, data array[] real x_law) {
    // Next to 0, an odd integrand is mere rounding, and would never converge
    real theta = abs(time) < 1e-8 * abs(anchor) ? 0 : time;
    return [log_prior_slope(theta, x_law)]';
  }

  // The slope of the part of the log prior that the ODE accumulates
  real log_prior_slope(real theta, data array[] real x_law) {
    return -0.5 * skewness(theta, x_law) / information(theta, x_law);
  }

  // a3, the mean third derivative of log f
  real skewness(real theta, data array[] real x_law) {
    return mean_over_x(1, theta, x_law);
  }

  // The inner integral: the mean of case `which` of x_integrand
  real mean_over_x(int which, real theta, data array[] real x_law) {
    return integrate_1d(x_integrand, negative_infinity(), 0, {theta}, x_law, {which}, 1e-7)
        + integrate_1d(x_integrand, 0, positive_infinity(), {theta}, x_law, {which}, 1e-7);
  }

  real x_integrand(real position, real complement, array[] real moving, data array[] real known,
      array[] int which) {
    real theta = moving[1], x_loc = known[1], x_log_constant = known[2], x_origin = known[3],
        x_scale = known[4], x_spread = known[5];
    real x_value = x_origin + x_spread * position;
    real log_density = x_log_constant - 0.5 * square(x_value - x_loc) / square(x_scale);
    if (!(log_density > -700) || is_inf(log_density)) return 0;
    real term = 0;
    if (which[1] == 1) {  // for skewness
      real inv_logit_minus_theta_x = inv_logit(-theta * x_value);
      real inv_logit_theta_x = inv_logit(theta * x_value);
      term = pow(x_value, 3) * (inv_logit_theta_x - inv_logit_minus_theta_x)
          * inv_logit_minus_theta_x * inv_logit_theta_x;
    } else if (which[1] == 2) {  // for information
      term = square(x_value) * inv_logit(-theta * x_value) * inv_logit(theta * x_value);
    } else if (which[1] == 3) {  // for target_slope
      term = x_value * inv_logit(-theta * x_value) * inv_logit(theta * x_value);
    } else if (which[1] == 4) {  // for target_at
      term = inv_logit(theta * x_value);
    }
    return guarded(term * x_spread * exp(log_density), log_density);
  }

  // Fisher information I
  real information(real theta, data array[] real x_law) {
    return mean_over_x(2, theta, x_law);
  }

  // The target's derivative
  real target_slope(real theta, data array[] real x_law) {
    return mean_over_x(3, theta, x_law);
  }

  // y ~ bernoulli(inv_logit(theta * x)), up to a constant, with row i counted weight[i] times
  real bernoulli_log_likelihood(real theta, data real sum_x_y, data vector weight, data vector x) {
    return theta * sum_x_y - dot_product(weight, log1p_exp(theta * x));
  }

  // The target
  real target_at(real theta, data array[] real x_law) {
    return mean_over_x(4, theta, x_law);
  }

  // The target for one row
  real row_target(real theta, real x_value) {
    return inv_logit(theta * x_value);
  }

  // log_prior at increasing points on the unbounded scale, for the table
  vector log_prior_along(data vector points, data real anchor, data array[] real x_law) {
    vector[rows(points)] values = zeros_vector(rows(points));
    values[1] = outer_integral(points[1], anchor, x_law);
    values[2:] = to_vector(ode_rk45_tol(outer_integral_rate, values[1:1], points[1],
        to_array_1d(points[2:]), 1e-9, 1e-9, 2000, anchor, x_law)[:, 1]);
    for (i in 1:rows(points)) {
      real theta = points[i];
      values[i] += -0.5 * log(abs(target_slope(theta, x_law)));
    }
    return values;
  }

  // An integrand, made safe: it can be 0 / 0 where nothing is left to add, and an overflow would
  // end the run
  real guarded(real term, real log_density) {
    if (abs(term) < 1e-100 || (is_nan(term) && log_density < -36)) return 0;
    if (!(abs(term) < 1e200)) reject("cannot integrate: the integrand overflows");
    return term;
  }

  // The log prior from its Chebyshev series in asinh(z). Past the table's ends it falls away.
  real table_value(real z, data real from, data real to, data vector table) {
    real inside = fmin(fmax(z, from + 1e-9), to - 1e-9);
    real x = (2 * asinh(inside) - asinh(from) - asinh(to)) / (asinh(to) - asinh(from));
    vector[rows(table)] orders = cumulative_sum(rep_vector(1, rows(table))) - 1;
    return dot_product(table, cos(orders * acos(x))) - table[1] / 2 - square(z - inside) / 2;
  }
}
data {
  int<lower=0> N;
  real anchor;  // where the outer integral starts; it sets only the prior's constant
  real sum_x_y;  // sum of x*y
  vector[N] weight;  // how many observations each row stands for
  vector[N] x;
  real x_loc, x_log_constant, x_origin, x_scale, x_spread;  // the covariate's law
  real free_centre, free_spread;  // Stan samples z, which is near a standard normal
  int<lower=0, upper=1> tabulate;  // 1 solves the prior once, for z in the range below
  real table_from, table_to;
  int<lower=0, upper=1> fence;  // 1 lets the prior fall away outside it, if no mass lies there
  int<lower=0, upper=1> report_target;  // 0 leaves target_value to the caller
  int<lower=0> N_new;  // rows to predict
  vector[N_new] x_new;
}
transformed data {
  array[5] real x_law = {x_loc, x_log_constant, x_origin, x_scale, x_spread};
  // The prior's Chebyshev series. It is used only if its later half is negligible.
  real middle = (asinh(table_to) + asinh(table_from)) / 2, half = asinh(table_to) - middle;
  vector[512] table = zeros_vector(512);
  int table_size = 0;
  for (count in {128, 256, 512}) {
    if (!tabulate || table_size > 0) break;
    vector[count] angles = pi() * (count - linspaced_vector(count, 0.5, count - 0.5)) / count;
    vector[count] values = log_prior_along(free_centre
        + free_spread * sinh(middle + half * cos(angles)), anchor, x_law);
    table[:count] = cos(linspaced_vector(count, 0, count - 1) * angles') * values * 2 / count;
    table_size = sum(abs(table[(count %/% 2 + 1):count])) < 1e-06 ? count %/% 2 : 0;
  }
}
parameters {
  real z;
}
transformed parameters {
  real theta = free_centre + free_spread * z;
  real lprior = table_size > 0 && (fence || (z > table_from && z < table_to))
      ? table_value(z, table_from, table_to, table[:table_size]) : log_prior(theta, anchor, x_law);
}
model {
  // Prior
  target += lprior;

  // Likelihood
  target += bernoulli_log_likelihood(theta, sum_x_y, weight, x);
}
generated quantities {
  real target_value = report_target ? target_at(theta, x_law) : not_a_number();
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  for (i in 1:N_new) {
    target_new[i] = row_target(theta, x_new[i]);
  }
}
