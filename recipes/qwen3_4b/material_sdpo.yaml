extends: [parts/material.yaml, parts/sdpo.yaml]
