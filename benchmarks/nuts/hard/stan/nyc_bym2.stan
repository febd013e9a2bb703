data {
  int N, N_edges;
  array[N_edges] int node1, node2;
  array[N] int y;
  vector[N] E;
  real scaling_factor;
}
transformed data {
  vector[N] log_E = log(E);
}
parameters {
  real beta0;
  real<lower=0> sigma;
  real<lower=0, upper=1> rho;
  vector[N] theta, phi;
}
model {
  beta0 ~ std_normal();
  sigma ~ std_normal();
  rho ~ beta(0.5, 0.5);
  theta ~ std_normal();
  target += -0.5 * dot_self(phi[node1] - phi[node2]);
  sum(phi) ~ normal(0, 0.001 * N);
  y ~ poisson_log(log_E + beta0 + sigma * (sqrt(1 - rho) * theta + sqrt(rho / scaling_factor) * phi));
}
