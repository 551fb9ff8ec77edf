extends: large_batches.yaml
method:
  name: srpo
train:
  lr: 5.0e-6
