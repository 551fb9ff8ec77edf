extends: [parts/chemistry.yaml, parts/srpo.yaml]
