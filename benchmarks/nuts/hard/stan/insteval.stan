data {
  int N, n_s, n_d, n_dept;
  array[N] int s, d, dept;
  matrix[N, 2] X;
  vector[N] y;
}
parameters {
  vector[2] b;
  real<lower=0> sd_s, sd_d, sd_dept, sigma;
  vector[n_s] z_s;
  vector[n_d] z_d;
  vector[n_dept] z_dept;
}
model {
  b ~ normal(0, 5);
  [sd_s, sd_d, sd_dept, sigma] ~ std_normal();
  z_s ~ std_normal();
  z_d ~ std_normal();
  z_dept ~ std_normal();
  y ~ normal_id_glm(X, (sd_s * z_s)[s] + (sd_d * z_d)[d] + (sd_dept * z_dept)[dept], b, sigma);
}
