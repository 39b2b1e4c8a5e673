# RecurrentPPO on the tasks of sb3_recurrent.envs. For any other environment, rl-zoo's own ppo_lstm.yml is read.

CartPoleHiddenVelocity-v0:
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e5
  normalize: true
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_0.001
  clip_range: lin_0.2
  policy_kwargs: "dict(memory_kwargs=dict(hidden_size=64), net_arch=[64], activation_fn=nn.ReLU, ortho_init=False)"
