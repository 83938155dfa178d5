"""Sangam: a serving system for diffusion language models."""
