# RecurrentA2C.

# The algorithm's own defaults, untuned.
default:
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e6

CartPoleHiddenVelocity-v0:
  policy: MlpLstmPolicy
  n_timesteps: !!float 3e5
  normalize: true
  n_envs: 16
  n_steps: 16
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: lin_0.003
  policy_kwargs: "dict(memory_kwargs=dict(hidden_size=64), net_arch=[64], activation_fn=nn.ReLU, ortho_init=False)"
