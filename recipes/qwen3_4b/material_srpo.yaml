extends: [parts/material.yaml, parts/srpo.yaml]
