extends: [parts/material.yaml, parts/grpo.yaml]
