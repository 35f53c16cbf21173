"""Products with weights, plain or quantised, in the form that each platform runs fastest."""
