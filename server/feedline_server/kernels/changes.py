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
