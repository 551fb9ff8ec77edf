extends: [parts/tooluse.yaml, parts/sdpo.yaml]
