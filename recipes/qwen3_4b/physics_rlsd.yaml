extends: [parts/physics.yaml, parts/rlsd.yaml]
