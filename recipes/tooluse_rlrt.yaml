extends: tooluse_grpo.yaml
method:
  name: rlrt
