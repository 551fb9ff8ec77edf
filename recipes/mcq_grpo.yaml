extends: tooluse_grpo.yaml
data:
  train: builtin:mcq
  val: builtin:mcq
rollout:
  max_new_tokens: 10
train:
  steps: 20
  prompts_per_step: 16  # one token decides the reward, so a step needs more questions to say anything
