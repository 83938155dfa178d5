"""The control plane, KV transfer, launchers and supervision."""
