"""`ModelFree`: real-valued states, discrete actions and unknown dynamics."""
