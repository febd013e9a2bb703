data {
  int N, n_year;
  matrix[N, 2] X;
  vector[N] y;
}
parameters {
  real<lower=0> sd1, sd2, sd3;
  real level0;
  vector[12] season0;
  vector[N] z_level;
  matrix[n_year, 12] z_season;
  vector[2] b;
}
model {
  matrix[n_year, 12] season;
  for (k in 1:12) season[:, k] = season0[k] + cumulative_sum(sd2 * z_season[:, k]);
  [sd1, sd2, sd3] ~ normal(0, 0.1);
  level0 ~ normal(7, 2);
  season0 ~ normal(0, 0.5);
  z_level ~ std_normal();
  to_vector(z_season) ~ std_normal();
  b ~ std_normal();
  y ~ normal_id_glm(X, level0 + cumulative_sum(sd1 * z_level) + to_vector(season'), b, sd3);
}
