extends: [parts/chemistry.yaml, parts/sdpo.yaml]
