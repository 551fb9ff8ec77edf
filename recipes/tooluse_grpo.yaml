# GRPO on generated tool calls, sized for a two-core laptop. The other laptop recipes extend it.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:tooluse
  val: builtin:tooluse
rollout:
  max_new_tokens: 24
train:
  steps: 30
  lr: 2.0e-5
