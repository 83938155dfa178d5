"""`sangam plan`: a search over simulations."""
