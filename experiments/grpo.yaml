# GRPO of a small chat model, on model-written instructions that a function checks. See docs/grpo.md.
name: grpo
entrypoint: python3 -m determined.launch.torch_distributed -- python3 -m detalign.entrypoints.grpo
resources:
  slots_per_trial: 1
searcher: {name: single, metric: eval_win_rate, smaller_is_better: false}
log_policies:
  - {name: no retry, pattern: "A restart cannot mend this", action: cancel_retries}
hyperparameters:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  datasets: [experiments/data/instructions_train.jsonl] # prompts, and the columns that the judge reads
  eval_fraction: 0.11
  lora: {}
  judge: experiments/rewards.py:follows_instruction # a TRL reward function, a reward model, or a list of them
  on_policy: {answers: 8, max_new_tokens: 24}
  generation: {max_new_tokens: 64} # room for the starting model, which writes more, to finish its answers
  training_args:
    per_device_train_batch_size: 4 # prompts
    gradient_accumulation_steps: 1
    gradient_checkpointing: false
    max_steps: 40
    learning_rate: 3.0e-4 # far above the default, since the run has so few steps
