"""From the user's files to token ids.

read/                    a source's files, and their rows
layouts/                 a row as a Conversation
tokenize/                a conversation as token ids with loss weights, truncated to the limits
store, split, stream     examples kept in the cache, held out, or read as they are used
report/, prepare         what `detalign data` shows; all of the above for one trial
"""
