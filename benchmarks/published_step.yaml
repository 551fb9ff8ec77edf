# The published tool-use SRPO step. `make bench-gpu` times it with random weights and 582-token prompts.
data:
  train: builtin:tooluse
rollout:
  max_new_tokens: 116
method:
  name: srpo
train:
  prompts_per_step: 64
  prompts_per_update: 32
