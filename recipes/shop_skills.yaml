# Two rounds of a skill bank on the generated shop, sized for a two-core laptop.
extends: shop_grpo.yaml
skills:
  mode: evolving
  bank: shop_bank.yml
  round_steps: 3
  max_skills: 4
  retries: 1
  analyst:
    max_cases: 2
    max_new_tokens: 48
    trial_turns: 0  # a 135M analyst seldom solves a task
  gate:
    tasks: 24
    max_candidates: 2
train:
  steps: 6
validation:
  every: 6
  samples_per_prompt: 1
