extends: large_batches.yaml
method:
  name: sdpo
train:
  lr: 1.0e-5
