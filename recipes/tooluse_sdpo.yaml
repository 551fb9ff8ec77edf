# SDPO learns only what the teacher does better than the student. The default wording of the teacher's prompt confuses
# a 135M model, so this one is terse. See docs/results.md.
extends: tooluse_grpo.yaml
method:
  name: sdpo
  alpha: 1
  teacher:
    update: frozen
    solution_template: " [Reply with {solution}]"
    request: ""
train:
  prompts_per_step: 8
  steps: 20
