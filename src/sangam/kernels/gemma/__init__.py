"""The row-wise operations of DiffusionGemma, which norms every branch before and after."""
