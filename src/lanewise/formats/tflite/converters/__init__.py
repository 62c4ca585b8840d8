"""A converter for each TFLite operator that is supported, under its `OperatorCode.name`, in a file per family."""

from lanewise.formats.tflite.converters import elementwise, images, layout, products, reduction, regions

CONVERTERS = {
    **elementwise.CONVERTERS,
    **images.CONVERTERS,
    **layout.CONVERTERS,
    **products.CONVERTERS,
    **reduction.CONVERTERS,
    **regions.CONVERTERS,
}
