"""Text to token ids and back. Needs neither torch nor a web framework."""
