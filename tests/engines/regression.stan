// A normal regression with switches that let the tests reach each way that Stan can fail.
data {
  int<lower=0> n;
  int<lower=1> p;
  matrix[n, p] x;
  vector[n] y;
  real limit;  // the density throws where beta[1] exceeds this
}
parameters {
  vector[p] beta;
  real<lower=0> sigma;
}
transformed parameters {
  real variance = square(sigma);
}
model {
  if (beta[1] > limit) {
    reject("beta[1] is over the limit: ", beta[1]);
  }
  beta ~ std_normal();
  sigma ~ lognormal(0, 1);
  y ~ normal_id_glm(x, 0, beta, sigma);
}
generated quantities {
  matrix[2, 3] grid = beta[1] * [[1, 2, 3], [4, 5, 6]];
  vector[n > 5 ? 0 : n] fitted;
  if (n <= 5) {
    fitted = x * beta;
  }
  real limit_seen = limit;
  real noise = std_normal_rng();
}
