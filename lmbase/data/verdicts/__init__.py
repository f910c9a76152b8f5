"""What the data says about whether an answer should be learned: a verdict on it, or a flag on one of its turns.

Training on an answer that someone marked as bad would go unnoticed. So a verdict is recognised in its usual
spellings, and one that cannot be read stops the run. `spellings` knows the names and values, `rows` decides which
fields of a file are verdicts, and `turns` applies the flags of a conversation's turns. `labels` reads
the verdicts of a file whose bad answers are trained on too.
"""
