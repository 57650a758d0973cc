"""The thresholds that several rules share, each with its reason."""

# Two sums of the same numbers in other orders keep at least half of their digits. That is 2^-12
# in float32, and the factor 8 allows for a sum of such sums through the layers of a model.
FLOAT32_ROUNDING = 8 * 2**-12
# The same for 16 bits: 2^-5.5 in float16 and 2^-4 in bfloat16, with no digits left for a margin.
HALF_ROUNDING = 2**-4

# Two factors this close are taken as the same. It tells N devices from N + 1 up to 20 devices, and
# no learning rate is tuned more finely, so a smaller change of a gradient is only a warning.
CLOSE = 0.05

# Under 16 rows, a mean's standard error is over a quarter of the spread, and says too little.
FEWEST_ROWS = 16

# A linear fit does this well on held-out rows, as a share of how well it does on other training
# rows. It is 1 if the two agree and 0 if they do not. The probe gives it only for a correlation
# over 1/2 on 48 rows or more, so its standard error is at most 0.3: this is two of those below 1.
AGREEMENT = 0.35
