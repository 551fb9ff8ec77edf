extends: [parts/tooluse.yaml, parts/grpo.yaml]
