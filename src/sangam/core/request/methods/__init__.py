"""Decoding methods whose tokens can change until their block ends. Each is a plain loop on the worker's host.

The usual method, "unmask", is not here: it never changes a token, so the sampler applies it on the device.
"""
