data {
  int n_pupil, n_item;
  array[n_pupil, n_item] int y;
}
parameters {
  vector[n_pupil] theta;
  vector[n_item] alpha;
  real<lower=0> beta;
}
model {
  vector[n_pupil] ability = beta * theta;
  theta ~ std_normal();
  alpha ~ normal(0, 100);
  beta ~ normal(0, 100);
  for (k in 1:n_item) y[:, k] ~ bernoulli_logit(ability - alpha[k]);
}
