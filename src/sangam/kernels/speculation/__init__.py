"""Drafts the branches of speculative passes before a forward, and verifies them after it."""
