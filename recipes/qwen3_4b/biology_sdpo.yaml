extends: [parts/biology.yaml, parts/sdpo.yaml]
