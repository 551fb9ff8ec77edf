# 4 prompts, 8 samples and 48 new tokens. `make bench-update` times it with random weights and 500-token prompts.
data:
  train: builtin:tooluse
rollout:
  max_new_tokens: 48
