data {
  int N, n_id, n_item;
  array[N] int id, item, y;
  matrix[N, 6] X;
}
parameters {
  vector[6] b;
  real<lower=0> sd_id, sd_item;
  vector[n_id] z_id;
  vector[n_item] z_item;
}
model {
  b ~ normal(0, 5);
  [sd_id, sd_item] ~ normal(0, 2);
  z_id ~ std_normal();
  z_item ~ std_normal();
  y ~ bernoulli_logit_glm(X, (sd_id * z_id)[id] + (sd_item * z_item)[item], b);
}
