data {
  int N, n_age, n_edu, n_age_edu, n_state, n_region_full;
  array[N] int age, edu, age_edu, state, region_full, y;
  matrix[N, 5] X;
}
parameters {
  vector[5] b;
  real<lower=0, upper=100> sd_age, sd_edu, sd_age_edu, sd_state, sd_region_full;
  vector[n_age] a_age;
  vector[n_edu] a_edu;
  vector[n_age_edu] a_age_edu;
  vector[n_state] a_state;
  vector[n_region_full] a_region_full;
}
model {
  b ~ normal(0, 100);
  a_age ~ normal(0, sd_age);
  a_edu ~ normal(0, sd_edu);
  a_age_edu ~ normal(0, sd_age_edu);
  a_state ~ normal(0, sd_state);
  a_region_full ~ normal(0, sd_region_full);
  y ~ bernoulli_logit_glm(X, a_age[age] + a_edu[edu] + a_age_edu[age_edu] + a_state[state]
                             + a_region_full[region_full], b);
}
