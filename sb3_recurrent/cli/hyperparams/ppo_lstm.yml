# RecurrentPPO on the tasks of sb3_recurrent.envs, POPGym and MiniGrid. For any other environment, rl-zoo's own ppo_lstm.yml is read.

CueRecall-v0: &recall
  policy: MlpLstmPolicy
  n_timesteps: !!float 2e5
  n_envs: 16
  n_steps: 256
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_0.003
  gae_lambda: 0.8
  ent_coef: 0.2
  normalize_value: true
  policy_kwargs: "dict(memory_kwargs=dict(hidden_size=64), net_arch=[64])"

NBack-v0:
  <<: *recall

ActionSequence-v0:
  <<: *recall
  n_timesteps: !!float 1e5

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

PendulumHiddenVelocity-v0:
  policy: MlpLstmPolicy
  n_timesteps: !!float 3e5
  normalize: true
  n_envs: 16
  n_steps: 128
  batch_size: 256
  sequence_length: 16
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: lin_0.002
  policy_kwargs: "dict(memory_kwargs=dict(hidden_size=64, init='torch'), net_arch=[64], activation_fn=nn.ReLU, ortho_init=False)"

PassiveTMaze-v0:
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e5
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_0.003
  ent_coef: lin_0.02
  policy_kwargs: "dict(memory_kwargs=dict(hidden_size=64), net_arch=[64])"

# An episode is a trial of 50 pulls, for which the best return is 14.15.
TwoArmedBandit-v0:
  policy: MlpLstmPolicy
  n_timesteps: !!float 3e5
  env_wrapper:
    - sb3_recurrent.envs.Trials:
        n_episodes: 50
    - sb3_recurrent.envs.PreviousActionReward
  n_envs: 32
  n_steps: 50
  batch_size: 400
  n_epochs: 4
  gamma: 0.9
  gae_lambda: 0.5
  learning_rate: lin_0.003
  ent_coef: lin_0.02
  policy_kwargs: "dict(memory_kwargs=dict(hidden_size=32), net_arch=[32])"

# POPGym, with `--gym-packages popgym`.
popgym-RepeatPreviousEasy-v0: &popgym
  auto: true
  n_envs: 16
  n_timesteps: !!float 1e6

popgym-RepeatPreviousMedium-v0:
  auto: true
  n_envs: 16
  n_timesteps: !!float 3e5

popgym-RepeatFirstEasy-v0: *popgym
popgym-CountRecallEasy-v0: *popgym
popgym-PositionOnlyCartPoleEasy-v0: *popgym
popgym-AutoencodeEasy-v0: *popgym

# With `--gym-packages minigrid`. The agent reads the symbols of a 3x3 view.
MiniGrid-MemoryS9-v0:
  auto: true
  n_envs: 16
  n_timesteps: !!float 1e6
  env_kwargs:
    agent_view_size: 3
  ignore_keys: [mission]
