# A small chat model learns from a larger one, on its own answers to model-written questions. See docs/distillation.md.
name: distill
entrypoint: python3 -m determined.launch.torch_distributed -- python3 -m detalign.entrypoints.distill
resources:
  slots_per_trial: 1
searcher: {name: single, metric: eval_reverse_kl, smaller_is_better: true}
log_policies:
  - {name: no retry, pattern: "A restart cannot mend this", action: cancel_retries}
hyperparameters:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  datasets: [experiments/data/facts_train.jsonl] # training reads only the prompts
  eval_fraction: 0.09
  lora: {}
  on_policy: {max_new_tokens: 16} # without this key it trains on the data's answers
  judge: experiments/rewards.py:names_the_fact # for the verdict alone: the student learns nothing from it
  generation: {max_new_tokens: 24}
  training_args:
    per_device_train_batch_size: 8 # prompts
    gradient_accumulation_steps: 1
    gradient_checkpointing: false
    learning_rate: 4.0e-4 # far above the default, since the run has so few steps
