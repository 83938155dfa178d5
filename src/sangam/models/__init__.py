"""One transformer, described by a spec, and the checkpoint formats that map onto it."""
