extends: [parts/biology.yaml, parts/grpo.yaml]
