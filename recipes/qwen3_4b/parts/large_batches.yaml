# SDPO and SRPO take larger steps than GRPO and RLSD.
extends: base.yaml
train:
  prompts_per_step: 64
  prompts_per_update: 32
