defaults:
  - transform@curiosity: episodic_curiosity
  - network@network: reachability
  - hook@reachability_hook: reachability
  - hook@metrics_hook: intrinsic_reward
  - _self_

reachability_hook:
  loss: ${network}
  warmup: 0

trainer:
  _target_: torchrl.trainers.algorithms.configs.trainers._make_ppo_trainer
  total_frames: 1024
  optim_steps_per_batch: 1
  num_epochs: 1
  progress_bar: false
  log_interval: 1
  hooks: ["${metrics_hook}"]
  logger: {_target_: torchrl.record.CSVLogger, exp_name: run, log_dir: "???"}
  optimizer: {_target_: torch.optim.Adam, _partial_: true}
  loss_module: {_target_: torchrl.objectives.ClipPPOLoss, _partial_: true}
  replay_buffer: null
  actor_network:
    _target_: torchrl.modules.ProbabilisticActor
    _convert_: all
    module:
      _target_: tensordict.nn.TensorDictModule
      module: {_target_: torch.nn.Linear, in_features: 3, out_features: 1}
      in_keys: [observation]
      out_keys: [loc]
    in_keys: [loc]
    distribution_class: {_target_: hydra.utils.get_class, path: torchrl.modules.TanhNormal}
    distribution_kwargs: {scale: {_target_: torch.ones, size: [1]}}
    return_log_prob: true
  critic_network:
    _target_: torchrl.modules.ValueOperator
    module: {_target_: torch.nn.Linear, in_features: 3, out_features: 1}
  collector:
    _target_: torchrl.collectors.Collector
    policy: ${..actor_network}
    frames_per_batch: 1024
    create_env_fn:
      _target_: torchrl.envs.TransformedEnv
      base_env: {_target_: torchrl.envs.GymEnv, env_name: Pendulum-v1}
      transform: ${curiosity}
