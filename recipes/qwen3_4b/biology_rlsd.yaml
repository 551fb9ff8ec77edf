extends: [parts/biology.yaml, parts/rlsd.yaml]
