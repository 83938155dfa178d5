"""Trains the bundled `demo` model on text that it generates itself. See docs/demo.md."""
