# RecurrentTRPO.

# The algorithm's own defaults, untuned.
default:
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e6

CartPoleHiddenVelocity-v0:
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e5
  normalize: true
  n_envs: 16
  n_steps: 64
  batch_size: 256
  sequence_length: 16
  gamma: 0.98
  gae_lambda: 0.8
  target_kl: 0.003  # With the default of 0.01, the agent often loses the task again.
  cg_max_steps: 10
  cg_damping: 0.01
  n_critic_updates: 5
  learning_rate: 0.003
  policy_kwargs: "dict(memory_kwargs=dict(hidden_size=32), net_arch=[32], activation_fn=nn.ReLU, ortho_init=False)"
