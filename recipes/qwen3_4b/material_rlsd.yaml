extends: [parts/material.yaml, parts/rlsd.yaml]
