extends: tooluse_grpo.yaml
data:
  train: builtin:mcq
  val: builtin:mcq
