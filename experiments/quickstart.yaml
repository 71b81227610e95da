# LoRA DPO of a small chat model on 80 model-written pairs. It takes a few minutes on a laptop.
name: quickstart
entrypoint: python3 -m determined.launch.torch_distributed -- python3 -m detalign.entrypoints.dpo
resources:
  slots_per_trial: 1
searcher: {name: single, metric: eval_win_rate, smaller_is_better: false}
log_policies:
  - {name: no retry, pattern: "A restart cannot mend this", action: cancel_retries}
hyperparameters:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  datasets: [experiments/data/direct_answers.jsonl]
  lora: {}
  judge: experiments/rewards.py:word_overlap # or a reward model, or an endpoint: see docs/judging.md
  generation: {answers: 2, max_new_tokens: 32}
  sample_max_new_tokens: 32
  training_args:
    learning_rate: 1.0e-4 # far above the default, since the run has so few steps
    eval_steps: 4
