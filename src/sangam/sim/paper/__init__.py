"""`sangam paper`: the evaluation of the paper, in the simulator."""
