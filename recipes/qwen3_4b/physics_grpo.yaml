extends: [parts/physics.yaml, parts/grpo.yaml]
