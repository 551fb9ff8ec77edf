# SDPO learns only what the teacher does better than the student. The default wording of the teacher's prompt confuses
# a 135M model, so this one is terse. See docs/results.md.
extends: tooluse_grpo.yaml
method:
  name: sdpo
  alpha: 1
  teacher:
    rate: 0.2
    solution_template: " (Reply with {solution})"
    request: ""
