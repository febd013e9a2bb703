functions {
  vector spectrum(real l, vector frequencies) {
    return sqrt(sqrt(2 * pi()) * l) * exp(-square(l) / 4 * square(frequencies));
  }
}
data {
  int N;
  vector[N] y;
  matrix[N, 40] basis1;
  matrix[N, 20] basis2;
  vector[40] frequencies1;
  vector[20] frequencies2;
}
parameters {
  real i1, i2;
  real<lower=0> sd1, sd2, l1, l2;
  vector[40] z1;
  vector[20] z2;
}
model {
  i1 ~ student_t(3, -13, 36);
  i2 ~ student_t(3, 0, 10);
  [sd1, sd2] ~ student_t(3, 0, 36);
  [l1, l2] ~ inv_gamma(1.124909, 0.0177);
  z1 ~ std_normal();
  z2 ~ std_normal();
  y ~ normal(i1 + basis1 * (sd1 * spectrum(l1, frequencies1) .* z1),
             exp(i2 + basis2 * (sd2 * spectrum(l2, frequencies2) .* z2)));
}
