data {
  int N;
  array[N] int y;
  matrix[N, 1536] X;
  real scale_global;
}
parameters {
  real beta0;
  vector[1536] z;
  vector<lower=0>[1536] l;
  real<lower=0> tau, slab;
}
model {
  real c2 = 4 * slab;
  vector[1536] l2 = square(l);
  beta0 ~ normal(0, 5);
  z ~ std_normal();
  l ~ cauchy(0, 1);
  tau ~ cauchy(0, 2 * scale_global);
  slab ~ inv_gamma(50, 50);
  y ~ bernoulli_logit_glm(X, beta0, tau * z .* sqrt(c2 * l2 ./ (c2 + square(tau) * l2)));
}
