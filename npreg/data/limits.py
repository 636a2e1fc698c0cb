"""The largest inputs accepted, set well above real use."""

MAX_ROWS = 20_000_000
MAX_VARIABLES = 50
MAX_LEVELS = 4_000  # of one factor; also the number of columns in a linear part
MAX_LINEAR_CELLS = MAX_ROWS * MAX_VARIABLES  # dummies may not outgrow the largest table
