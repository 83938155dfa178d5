"""DiffusionGemma: its config, its layer and its forward."""
