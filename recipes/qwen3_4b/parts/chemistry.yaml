# SciKnowEval (Feng et al., 2024), as split by github.com/lasgroup/SDPO.
data:
  train: https://raw.githubusercontent.com/lasgroup/SDPO/0e6d5106abe69f578c63bf38a9394e22905c8773/datasets/sciknoweval/chemistry/train.json
  val: https://raw.githubusercontent.com/lasgroup/SDPO/0e6d5106abe69f578c63bf38a9394e22905c8773/datasets/sciknoweval/chemistry/test.json
