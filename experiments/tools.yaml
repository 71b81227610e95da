# GRPO teaches a small chat model to call a calculator, on products that it cannot work out. See docs/tools.md.
name: tools
entrypoint: python3 -m determined.launch.torch_distributed -- python3 -m detalign.entrypoints.grpo
resources:
  slots_per_trial: 1
searcher: {name: single, metric: eval_win_rate, smaller_is_better: false}
log_policies:
  - {name: no retry, pattern: "A restart cannot mend this", action: cancel_retries}
hyperparameters:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: experiments/tools.jinja # the model's own has no tools; remove this for one that does
  datasets: [experiments/data/products_train.jsonl] # each prompt shows one call first, or the model would never try one
  eval_fraction: 0.1
  lora: {}
  judge: experiments/calculator.py:is_right
  on_policy:
    tools: [experiments/calculator.py:multiply]
    answers: 8
    max_turns: 2
    max_new_tokens: 80 # for all turns, and the results between them
  training_args:
    per_device_train_batch_size: 4 # prompts
    gradient_accumulation_steps: 1
    gradient_checkpointing: false
    max_steps: 6
    lr_scheduler_type: constant
    learning_rate: 4.0e-4 # far above the default, since the run has so few steps
