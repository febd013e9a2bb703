data {
  int N, n_county;
  array[N] int county;
  vector[N] floor_measure, y;
}
parameters {
  real mu_alpha, mu_beta;
  real<lower=0> sigma_alpha, sigma_beta, sigma_y;
  vector[n_county] alpha, beta;
}
model {
  [mu_alpha, mu_beta] ~ normal(0, 10);
  [sigma_alpha, sigma_beta, sigma_y] ~ std_normal();
  alpha ~ normal(mu_alpha, sigma_alpha);
  beta ~ normal(mu_beta, sigma_beta);
  y ~ normal(alpha[county] + beta[county] .* floor_measure, sigma_y);
}
