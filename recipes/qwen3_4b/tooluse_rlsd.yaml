extends: [parts/tooluse.yaml, parts/rlsd.yaml]
