"""The requests that the optimizer gets, and how a prompt is parsed from its reply.

Cached replies are keyed by the text of these requests. If one character changes, stored searches cannot resume.
"""
