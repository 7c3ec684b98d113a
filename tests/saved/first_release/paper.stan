// Model: bernoulli, with log density y*(theta*x - log1p_exp(theta*x)) - (1 - y)*log1p_exp(theta*x).
// Target: mean, averaged over the covariates.
// Prior: pmm; the predictive mean equals the plug-in estimate, up to o(1/n).
// Solution: exact, by inner quadrature and an outer ODE.
//
// Written by pmmstan. Edit it freely, then call model.fit(data, stan_file=path), or run it with
// CmdStan on model.stan_data(data, newdata). The predictive mean is the average of target_value
// over the draws. Row i's mean is the average of target_new[i], weighted by exp(log_weight_new[i]).
functions {
  // The integrand, with x standardised
  real skewness_integrand(real position, real complement, array[] real moving,
      data array[] real known, data array[] int unused) {
    real theta = moving[1];
    real x_loc = known[1];
    real x_log_constant = known[2];
    real x_origin = known[3];
    real x_scale = known[4];
    real x_spread = known[5];
    real x_value = x_origin + x_spread * position;
    real log_density = x_log_constant - 0.5 * square(x_value - x_loc) / square(x_scale);
    if (!(log_density > -700) || is_inf(log_density)) {
      return 0;
    }
    real inv_logit_term = inv_logit(-theta * x_value);
    real inv_logit_term_2 = inv_logit(theta * x_value);
    real term = x_spread * pow(x_value, 3) * (inv_logit_term_2 - inv_logit_term) * inv_logit_term
        * inv_logit_term_2 * exp(log_density);
    // Where nothing is left to add, the formula or its gradient may be 0 / 0
    if (abs(term) < 1e-100 || (is_nan(term) && log_density < -36)) {
      return 0;
    }
    // An overflow inside the integrator would end the whole run
    if (!(abs(term) < 1e200)) {
      reject("cannot integrate skewness_integrand: it overflows");
    }
    return term;
  }

  // a3, the mean third derivative of log f
  real skewness(real theta, data array[] real x_law) {
    return (integrate_1d(skewness_integrand, negative_infinity(), 0, {theta}, x_law, {0}, 1e-7)
        + integrate_1d(skewness_integrand, 0, positive_infinity(), {theta}, x_law, {0}, 1e-7));
  }

  // The integrand, with x standardised
  real information_integrand(real position, real complement, array[] real moving,
      data array[] real known, data array[] int unused) {
    real theta = moving[1];
    real x_loc = known[1];
    real x_log_constant = known[2];
    real x_origin = known[3];
    real x_scale = known[4];
    real x_spread = known[5];
    real x_value = x_origin + x_spread * position;
    real log_density = x_log_constant - 0.5 * square(x_value - x_loc) / square(x_scale);
    if (!(log_density > -700) || is_inf(log_density)) {
      return 0;
    }
    real term = x_spread * square(x_value) * inv_logit(-theta * x_value) * inv_logit(theta
        * x_value) * exp(log_density);
    // Where nothing is left to add, the formula or its gradient may be 0 / 0
    if (abs(term) < 1e-100 || (is_nan(term) && log_density < -36)) {
      return 0;
    }
    // An overflow inside the integrator would end the whole run
    if (!(abs(term) < 1e200)) {
      reject("cannot integrate information_integrand: it overflows");
    }
    return term;
  }

  // Fisher information I
  real information(real theta, data array[] real x_law) {
    return (integrate_1d(information_integrand, negative_infinity(), 0, {theta}, x_law, {0}, 1e-7)
        + integrate_1d(information_integrand, 0, positive_infinity(), {theta}, x_law, {0}, 1e-7));
  }

  // The slope of the part of the log prior that the ODE accumulates
  real log_prior_slope(real theta, data array[] real x_law) {
    return -0.5 * skewness(theta, x_law) / information(theta, x_law);
  }

  // The ODE's right-hand side. Its time must increase, so the direction is passed apart.
  vector outer_integral_rate(real position, vector state, int direction, data real first,
      data array[] real x_law) {
    real span = first + direction * position;
    // Next to 0, an integrand that is odd in the parameter is mere rounding, and would never
    // converge
    real theta = abs(span) < 1e-8 * abs(first) ? 0 : span;
    return [direction * (log_prior_slope(theta, x_law))]';
  }

  // The outer integral, as an ODE solve
  real outer_integral(real theta, data real anchor, data array[] real x_law) {
    real span = theta - anchor;
    int direction = span > 0 ? 1 : -1;
    // The solver crashes on a time within rounding of 0
    if (abs(span) < 1e-15) {
      return 0;
    }
    return ode_rk45_tol(outer_integral_rate, [0]', 0, {abs(span)}, 1e-9, 1e-9, 2000, direction,
        anchor, x_law)[1, 1];
  }

  // The integrand, with x standardised
  real target_slope_integrand(real position, real complement, array[] real moving,
      data array[] real known, data array[] int unused) {
    real theta = moving[1];
    real x_loc = known[1];
    real x_log_constant = known[2];
    real x_origin = known[3];
    real x_scale = known[4];
    real x_spread = known[5];
    real x_value = x_origin + x_spread * position;
    real log_density = x_log_constant - 0.5 * square(x_value - x_loc) / square(x_scale);
    if (!(log_density > -700) || is_inf(log_density)) {
      return 0;
    }
    real term = x_spread * x_value * inv_logit(-theta * x_value) * inv_logit(theta * x_value)
        * exp(log_density);
    // Where nothing is left to add, the formula or its gradient may be 0 / 0
    if (abs(term) < 1e-100 || (is_nan(term) && log_density < -36)) {
      return 0;
    }
    // An overflow inside the integrator would end the whole run
    if (!(abs(term) < 1e200)) {
      reject("cannot integrate target_slope_integrand: it overflows");
    }
    return term;
  }

  // The target's derivative
  real target_slope(real theta, data array[] real x_law) {
    return (integrate_1d(target_slope_integrand, negative_infinity(), 0, {theta}, x_law, {0}, 1e-7)
        + integrate_1d(target_slope_integrand, 0, positive_infinity(), {theta}, x_law, {0}, 1e-7));
  }

  // Up to a constant
  real log_prior(real theta, data real anchor, data array[] real x_law) {
    return outer_integral(theta, anchor, x_law) - 0.5 * log(abs(target_slope(theta, x_law)));
  }

  // The log prior at increasing points on the unbounded scale
  vector log_prior_along(data vector points, data real anchor, data array[] real x_law) {
    vector[rows(points)] values;
    real first = outer_integral(points[1], anchor, x_law);
    array[rows(points) - 1] vector[1] path = ode_rk45_tol(outer_integral_rate, [first]', points[1],
        to_array_1d(points[2:]), 1e-9, 1e-9, 2000, 1, 0.0, x_law);
    for (i in 1:rows(points)) {
      real theta = points[i];
      values[i] = (i == 1 ? first : path[i - 1, 1]) - 0.5 * log(abs(target_slope(theta, x_law)));
    }
    return values;
  }

  // Coefficients of the polynomial through values at the points -cos(pi * (0:degree) / degree)
  vector chebyshev_fit(vector values) {
    int degree = rows(values) - 1;
    vector[degree + 1] angles = linspaced_vector(degree + 1, 0, pi());
    vector[degree + 1] halves = append_row(append_row(0.5, ones_vector(degree - 1)), 0.5);
    vector[degree + 1] coefficients;
    for (k in 0:degree) {
      coefficients[k + 1] = 2 * dot_product(halves .* reverse(values), cos(k * angles)) / degree;
    }
    return halves .* coefficients;
  }

  // That polynomial at x in [-1, 1], by Clenshaw's recurrence
  real chebyshev_value(real x, vector coefficients) {
    real near = 0;
    real far = 0;
    for (k in 0:(rows(coefficients) - 2)) {
      real next = coefficients[rows(coefficients) - k] + 2 * x * near - far;
      far = near;
      near = next;
    }
    return coefficients[1] + x * near - far;
  }

  // The tabulated log prior. Past the table's ends it falls away.
  real table_value(real z, data real from, data real to, data vector table) {
    real inside = fmin(fmax(z, from), to);
    real x = (2 * asinh(inside) - asinh(from) - asinh(to)) / (asinh(to) - asinh(from));
    return chebyshev_value(x, table) - 0.5 * square(z - inside);
  }

  // The integrand, with x standardised
  real target_at_integrand(real position, real complement, array[] real moving,
      data array[] real known, data array[] int unused) {
    real theta = moving[1];
    real x_loc = known[1];
    real x_log_constant = known[2];
    real x_origin = known[3];
    real x_scale = known[4];
    real x_spread = known[5];
    real x_value = x_origin + x_spread * position;
    real log_density = x_log_constant - 0.5 * square(x_value - x_loc) / square(x_scale);
    if (!(log_density > -700) || is_inf(log_density)) {
      return 0;
    }
    real term = x_spread * inv_logit(theta * x_value) * exp(log_density);
    // Where nothing is left to add, the formula or its gradient may be 0 / 0
    if (abs(term) < 1e-100 || (is_nan(term) && log_density < -36)) {
      return 0;
    }
    // An overflow inside the integrator would end the whole run
    if (!(abs(term) < 1e200)) {
      reject("cannot integrate target_at_integrand: it overflows");
    }
    return term;
  }

  // The target
  real target_at(real theta, data array[] real x_law) {
    return (integrate_1d(target_at_integrand, negative_infinity(), 0, {theta}, x_law, {0}, 1e-7)
        + integrate_1d(target_at_integrand, 0, positive_infinity(), {theta}, x_law, {0}, 1e-7));
  }

  // The target for one row
  real row_target(real theta, real x_value) {
    return inv_logit(theta * x_value);
  }
}
data {
  int<lower=0> N;
  real anchor;  // where the outer integral starts; it sets only the prior's constant
  real sum_x_y;  // sum of x*y
  vector[N] weight;  // how many observations each row stands for
  vector[N] x;
  real x_loc;
  real x_log_constant;
  real x_origin;
  real x_scale;
  real x_spread;
  // The sampler works on z, where the posterior is near a standard normal
  vector[1] centre;
  matrix[1, 1] spread;
  int<lower=0, upper=1> tabulate;  // 0 evaluates the prior directly at every step
  real table_from;  // the range of z that the table covers
  real<lower=table_from> table_to;
  // 1 lets the prior fall away past that range instead of solving it. Use it only if no mass lies
  // there.
  int<lower=0, upper=1> fence;
  int<lower=0, upper=1> report_target;  // 0 leaves target_value to the caller
  int<lower=0> N_new;  // rows to predict
  vector[N_new] x_new;
}
transformed data {
  array[5] real x_law = {x_loc, x_log_constant, x_origin, x_scale, x_spread};
  // The log prior as a polynomial in asinh(z), fitted at every other node and checked at the rest.
  // If no degree passes the check, table_size stays 0 and the table is not used.
  real middle = 0.5 * (asinh(table_to) + asinh(table_from));
  real half = 0.5 * (asinh(table_to) - asinh(table_from));
  vector[257] table = zeros_vector(257);
  int table_size = 0;
  int degree = 64;
  while (tabulate && table_size == 0 && degree <= 256) {
    vector[2 * degree + 1] nodes = -cos(linspaced_vector(2 * degree + 1, 0, pi()));
    vector[2 * degree + 1] values = log_prior_along(centre[1] + spread[1, 1] * sinh(middle + half
        * nodes), anchor, x_law);
    real error = 0;
    table[1:(degree + 1)] = chebyshev_fit(values[linspaced_int_array(degree + 1, 1, 2 * degree
        + 1)]);
    for (i in 1:degree) {
      error += square(chebyshev_value(nodes[2 * i], table[1:(degree + 1)]) - values[2 * i]);
    }
    if (sqrt(error) < 1e-6) {
      table_size = degree + 1;
    }
    degree *= 2;
  }
}
parameters {
  vector[1] z;
}
transformed parameters {
  real theta;
  {
    vector[1] free = centre + spread * z;
    theta = free[1];
  }
  real lprior = table_size > 0 && (fence || (z[1] > table_from && z[1] < table_to))
      ? table_value(z[1], table_from, table_to, table[1:table_size]) : log_prior(theta, anchor,
      x_law);
}
model {
  // Prior
  target += lprior;

  // Likelihood, up to a constant
  target += theta * sum_x_y - dot_product(weight, log1p_exp(theta * x));
}
generated quantities {
  real target_value = report_target ? target_at(theta, x_law) : not_a_number();
  vector[N_new] target_new;
  vector[N_new] log_weight_new = zeros_vector(N_new);
  for (i in 1:N_new) {
    target_new[i] = row_target(theta, x_new[i]);
  }
}
