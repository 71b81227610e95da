# LoRA DPO that teaches a small vision-language model to name the shapes in a picture. See docs/images.md.
# Draw the pictures first: python experiments/shapes.py
name: images
entrypoint: python3 -m determined.launch.torch_distributed -- python3 -m detalign.entrypoints.dpo
resources:
  slots_per_trial: 1
searcher: {name: single, metric: eval_win_rate, smaller_is_better: false}
log_policies:
  - {name: no retry, pattern: "A restart cannot mend this", action: cancel_retries}
hyperparameters:
  model_name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: # one tile of 256 pixels, which is 16 tokens, in place of 17 tiles of 512
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
  datasets: [experiments/data/shapes/train.jsonl]
  eval_fraction: 0.17
  lora: {}
  sft_loss_ratio: 1.0 # DPO only ranks the two answers; this also teaches the model to write the chosen one
  judge: experiments/shapes.py:names_the_shapes
  generation: {max_new_tokens: 48, temperature: 0}
  training_args:
    learning_rate: 4.0e-4 # far above the default, since the run has so few steps
    eval_strategy: "no" # only at the last step
