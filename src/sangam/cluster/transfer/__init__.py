"""Moves a prefill's KV to the worker that decodes it, layer by layer, in threads of its own.

The receiver opens a link to the sender and pulls. So a sender that was given up for dead, and then
wakes, cannot write into pages that have since gone to another request.
"""
