extends: [parts/biology.yaml, parts/srpo.yaml]
