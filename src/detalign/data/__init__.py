"""From the user's files to the packed row. `prepare` does it all for one trial.

read/        a source's files, and their rows
layouts/     a row as a Conversation
images/      references to images, a model's processor, and ids that carry images
labels/      which answers are trained as good ones
tokenize/    a conversation as token ids with loss weights, truncated to the limits
account/     how a source was read, and what was not
reader       takes a source's rows through those five
store/       the examples in the cache
splits/      which examples are trained on and which are held out
prompts, training_prompts, scoring
             the same rows as prompts to answer, or as answers to score
report/      what `detalign data` shows
packing/     examples as micro-batches

All stages share `conversation` (the type), `identity` (which prompts are the same) and `limits` (a row's size).
"""
