extends: [parts/physics.yaml, parts/srpo.yaml]
