"""Helper functions written in Stan. Each is emitted only into the programs that call it."""

from pmmstan.numerics.quadrature import LOG_NEGLIGIBLE
from pmmstan.numerics.tails import CLOGLOG_LINEAR_THRESHOLD

_TAIL_NODE_COUNT, _TAIL_STEP_SIZE = 52, 0.2  # accurate to 1e-7 for shape parameters of at least 0.03
_TAIL_GRID_CODE = f"{_TAIL_STEP_SIZE} * cumulative_sum(rep_vector(1, {_TAIL_NODE_COUNT})) - 3.4"

LIBRARY_FUNCTIONS = {
    "polygamma": """\
// The polygamma function of order 2 or more: a recurrence up to 15, then its asymptotic series
real polygamma(int order, real x) {
vector[6] bernoulli = [1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730]';
real far = x + 15;
real total = tgamma(order) * pow(far, -order) + 0.5 * tgamma(order + 1) * pow(far, -order - 1);
for (k in 0:14) {
total += tgamma(order + 1) * pow(x + k, -order - 1);
}
for (k in 1:6) {
total += bernoulli[k] * tgamma(2 * k + order) / tgamma(2 * k + 1) * pow(far, -2 * k - order);
}
return order % 2 == 1 ? total : -total;
}""",
    "log_Phi": """\
// The log of the normal distribution function; std_normal_lcdf has only an approximate gradient.
// Below -37, where erfc underflows, a continued fraction carries it on.
real log_Phi(real x) {
real far = fmin(x, -37);
real beyond = 0.5 * (square(far) - square(37))\
 + log((far + inv(far + 2 / far)) / -(37 + inv(37 + 2.0 / 37)));
return log(0.5 * erfc(fmax(x, -37) * -sqrt(0.5))) - beyond;
}

vector log_Phi(vector x) {
vector[rows(x)] far = fmin(x, -37);
vector[rows(x)] beyond = 0.5 * (square(far) - square(37))\
 + log((far + inv(far + 2 ./ far)) / -(37 + inv(37 + 2.0 / 37)));
return log(0.5 * erfc(fmax(x, -37) * -sqrt(0.5))) - beyond;
}""",
    "log_inv_cloglog": "\n\n".join(
        f"""\
{kind} log_inv_cloglog({kind} x) {{  // log(1 - exp(-exp(x))), which is x where exp(x) would underflow
return log1m_exp(-exp(fmax(fmin(x, 30), {CLOGLOG_LINEAR_THRESHOLD:g}))) + fmin(x + {-CLOGLOG_LINEAR_THRESHOLD:g}, 0);
}}"""
        for kind in ("real", "vector")
    ),
    "tail_nodes": f"""\
// A double-exponential rule for an integral from 0 to infinity: its nodes, and the logs of its weights
vector tail_nodes() {{
vector[{_TAIL_NODE_COUNT}] steps = {_TAIL_GRID_CODE};
return exp(steps - exp(-steps));
}}""",
    "tail_log_weights": f"""\
vector tail_log_weights() {{
vector[{_TAIL_NODE_COUNT}] steps = {_TAIL_GRID_CODE};
return log({_TAIL_STEP_SIZE}) + steps - exp(-steps) + log1p_exp(-steps);
}}""",
    "log_gamma_tail": f"""\
// The log chance that a standard gamma is below exp(u), for side -1, or above it, for side 1.
// Stan's gamma_lccdf loses its gradient far out, so the density is integrated away from its middle.
real log_gamma_tail(real shape, real u, data real side) {{
real x = exp(u);
real away = x > shape + 1 ? 1.0 : -1.0;
real width = inv(sqrt(square(x - shape) + x));
vector[{_TAIL_NODE_COUNT}] moves = away * width * tail_nodes();
real beyond = shape * u - x - lgamma(shape) + log(width)\
 + log_sum_exp(tail_log_weights() + shape * moves - x * expm1(fmin(moves, 40)));
return away * side > 0 ? beyond : log1m_exp(beyond);
}}""",
    "log_count_tail": """\
// The same for a shape that is data, where Stan's own function serves until far out
real log_count_tail(data real shape, real u, data real side) {
real above = gamma_q(shape, exp(u));
if (above < 1e-200 || above > 0.9999) return log_gamma_tail(shape, u, side);
return side > 0 ? log(above) : log1m(above);
}""",
    "log_inc_beta": f"""\
// The log chance that a beta(a, b) is below inv_logit(u). Its logit's density is integrated away from the middle.
real log_inc_beta(real a, real b, real u) {{
real away = u > log((a + 1) / (b + 1)) ? 1.0 : -1.0;
real slope = a * inv_logit(-u) - b * inv_logit(u);
real width = inv(sqrt(square(slope) + (a + b) * inv_logit(u) * inv_logit(-u)));
vector[{_TAIL_NODE_COUNT}] points = u + away * width * tail_nodes();
real beyond = log(width) - lbeta(a, b)\
 + log_sum_exp(tail_log_weights() - a * log1p_exp(-points) - b * log1p_exp(points));
return away < 0 ? beyond : log1m_exp(beyond);
}}""",
    "standard_t_probability": """\
real standard_t_probability(real df, real x) {
return student_t_cdf(x | df, 0, 1);
}""",
    "standard_t_quantile": """\
real standard_t_quantile(real df, real p) {
return (p < 0.5 ? -1 : 1) * sqrt(df / inv_inc_beta(df / 2, 0.5, 2 * fmin(p, 1 - p)) - df);
}""",
    "inv_gamma_q": """\
// The x at which gamma_q(shape, x) = p: bisection in log x, and a last Newton step that carries the gradient
real inv_gamma_q(real shape, real p) {
real log_x = 0, width = 512;
for (k in 1:45) {
log_x += gamma_q(shape, exp(log_x)) > p ? width / 2 : -width / 2;
width /= 2;
}
return exp(log_x) + (gamma_q(shape, exp(log_x)) - p) / exp((shape - 1) * log_x - exp(log_x) - lgamma(shape));
}""",
    "softplus": """\
// log1p_exp, in steps that run on whole vectors, and so faster
vector softplus(vector x) {
vector[rows(x)] magnitude = abs(x);
return 0.5 * (x + magnitude) + log1p(exp(-magnitude));
}""",
    "log_anchor": """\
// A weak prior for a predictor that may run to infinity: sech((eta - centre) / (2 * spread)),
// to a power that the rows share. `anchor` holds that power, the centre and the spread.
real log_anchor(vector eta, data vector weight, data vector anchor) {
if (anchor[1] == 0) return 0;
vector[rows(eta)] u = abs(eta - anchor[2]) / anchor[3];
return -anchor[1] * dot_product(weight, u / 2 + log(1 + exp(-u))) / sum(weight);
}""",
    "log_determinant_scaled": """\
// Stan's own takes a matrix whose rows differ greatly in their units for singular, and loses its gradient
real log_determinant_scaled(matrix entries) {
vector[rows(entries)] sizes = diagonal(entries);
return sum(log(sizes)) + log_determinant(quad_form_diag(entries, inv_sqrt(sizes)));
}""",
    "guarded": f"""\
// An integrand, made safe: it can be 0 / 0 where nothing is left to add, and an overflow would end the run
real guarded(real term, real log_density) {{
if (abs(term) < 1e-100 || (is_nan(term) && log_density < {LOG_NEGLIGIBLE:g})) return 0;
if (!(abs(term) < 1e200)) reject("cannot integrate: the integrand overflows");
return term;
}}""",
    "table_value": """\
// The log prior from its Chebyshev series in asinh(z). Past the table's ends it falls away.
real table_value(real z, data real from, data real to, data vector table) {
real inside = fmin(fmax(z, from + 1e-9), to - 1e-9);
real x = (2 * asinh(inside) - asinh(from) - asinh(to)) / (asinh(to) - asinh(from));
vector[rows(table)] orders = cumulative_sum(rep_vector(1, rows(table))) - 1;
return dot_product(table, cos(orders * acos(x))) - table[1] / 2 - square(z - inside) / 2;
}""",
}
