# RecurrentSAC. Its defaults need no tuning, so an entry only sets a budget. Any other environment gets `auto: true`.

CartPoleHiddenVelocity-v0: &small
  policy: MlpLstmPolicy
  n_timesteps: !!float 2e4

PendulumHiddenVelocity-v0:
  <<: *small
