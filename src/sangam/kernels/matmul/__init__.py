"""Matrix products that PyTorch lacks: with a gated activation fused in, and in FP8."""
