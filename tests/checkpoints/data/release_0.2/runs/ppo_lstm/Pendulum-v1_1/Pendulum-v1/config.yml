!!python/object/apply:collections.OrderedDict
- - - auto
    - true
  - - learning_rate
    - lin_0.01
  - - n_envs
    - 2
  - - n_steps
    - 16
  - - n_timesteps
    - 96
  - - normalize
    - true
  - - policy_kwargs
    - encoder_size: 4
      memory: gru
      memory_kwargs:
        hidden_size: 4
      net_arch: []
