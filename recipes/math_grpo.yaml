extends: tooluse_grpo.yaml
data:
  train: builtin:math
  val: builtin:math
