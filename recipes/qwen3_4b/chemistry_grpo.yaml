extends: [parts/chemistry.yaml, parts/grpo.yaml]
