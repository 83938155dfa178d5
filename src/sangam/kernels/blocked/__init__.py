"""Products on x86 CPUs, with weights held in the blocked layout that oneDNN multiplies fastest."""
