extends: base.yaml
method:
  name: grpo
