extends: base.yaml
method:
  name: rlsd
