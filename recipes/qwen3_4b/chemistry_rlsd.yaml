extends: [parts/chemistry.yaml, parts/rlsd.yaml]
