extends: [parts/tooluse.yaml, parts/srpo.yaml]
