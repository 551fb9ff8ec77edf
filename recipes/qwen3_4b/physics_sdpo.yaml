extends: [parts/physics.yaml, parts/sdpo.yaml]
