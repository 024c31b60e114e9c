"""What a step can do to an image."""

NOTHING = 0
# Each of these gives a level by that level alone, so a run of them is one table. The last three
# first look at the whole image.
BRIGHTNESS, SOLARIZE, POSTERIZE, CONTRAST, AUTOCONTRAST, EQUALIZE = range(1, 7)
# These need a pixel's three levels,
SATURATION, HUE, GREY = range(7, 10)
# these its neighbours too,
BLUR, SHARPNESS = 10, 11
# and this one moves it.
AFFINE = 12
# Only the CPU has kernels for the rest. This one moves pixels by a projective map or a hard edge.
OTHER_MAP = 13
# These go through 8-bit HSV: OpenCV's, with three amounts, and Pillow's.
HSV_GAINS, PILLOW_HUE = 14, 15
# It adds to the levels below 128.
LIFT_DARK = 16
