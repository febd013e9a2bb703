data {
  int N, n_group, n_scenario;
  array[N] int group, scenario;
  vector[N] y;
}
parameters {
  real mu_a, mu_b;
  real<lower=0, upper=100> sigma_a, sigma_b, sigma_y;
  vector[n_group] a;
  vector[n_scenario] b;
}
model {
  [mu_a, mu_b] ~ std_normal();
  a ~ normal(10 * mu_a, sigma_a);
  b ~ normal(10 * mu_b, sigma_b);
  y ~ normal(a[group] + b[scenario], sigma_y);
}
