"""The operators. Given a graph's values each adds a node; given arrays it computes at once.

Every one also takes `name=` and `quantization=` (the result's), and eagerly `out=`, `threads=` and `backends=`.
"""

from lanewise import operators as _operators
from lanewise.api.eager import eager as _eager

cast = _eager(_operators.conversion.cast)
convert = _eager(_operators.conversion.convert)

abs = _eager(_operators.elementwise.abs)
add = _eager(_operators.elementwise.add)
ceil = _eager(_operators.elementwise.ceil)
clamp = _eager(_operators.elementwise.clamp)
divide = _eager(_operators.elementwise.divide)
elu = _eager(_operators.elementwise.elu)
exp = _eager(_operators.elementwise.exp)
floor = _eager(_operators.elementwise.floor)
floor_divide = _eager(_operators.elementwise.floor_divide)
gelu = _eager(_operators.elementwise.gelu)
hardswish = _eager(_operators.elementwise.hardswish)
leaky_relu = _eager(_operators.elementwise.leaky_relu)
log = _eager(_operators.elementwise.log)
maximum = _eager(_operators.elementwise.maximum)
minimum = _eager(_operators.elementwise.minimum)
multiply = _eager(_operators.elementwise.multiply)
negative = _eager(_operators.elementwise.negative)
prelu = _eager(_operators.elementwise.prelu)
relu = _eager(_operators.elementwise.relu)
round = _eager(_operators.elementwise.round)
rsqrt = _eager(_operators.elementwise.rsqrt)
sigmoid = _eager(_operators.elementwise.sigmoid)
sqrt = _eager(_operators.elementwise.sqrt)
square = _eager(_operators.elementwise.square)
squared_difference = _eager(_operators.elementwise.squared_difference)
subtract = _eager(_operators.elementwise.subtract)
tanh = _eager(_operators.elementwise.tanh)

argmax = _eager(_operators.indexing.argmax)
argmin = _eager(_operators.indexing.argmin)
gather_nd = _eager(_operators.indexing.gather_nd)

broadcast_to = _eager(_operators.layout.broadcast_to)
copy = _eager(_operators.layout.copy)
depth_to_space = _eager(_operators.layout.depth_to_space)
expand_dims = _eager(_operators.layout.expand_dims)
reshape = _eager(_operators.layout.reshape)
space_to_depth = _eager(_operators.layout.space_to_depth)
squeeze = _eager(_operators.layout.squeeze)
transpose = _eager(_operators.layout.transpose)

group_norm = _eager(_operators.normalization.group_norm)
instance_norm = _eager(_operators.normalization.instance_norm)
layer_norm = _eager(_operators.normalization.layer_norm)
rms_norm = _eager(_operators.normalization.rms_norm)

argmax_pool2d = _eager(_operators.pooling.argmax_pool2d)
average_pool2d = _eager(_operators.pooling.average_pool2d)
max_pool2d = _eager(_operators.pooling.max_pool2d)
unpool2d = _eager(_operators.pooling.unpool2d)

attention = _eager(_operators.attention.attention)
conv2d = _eager(_operators.products.conv2d)
conv_transpose2d = _eager(_operators.products.conv_transpose2d)
depthwise_conv2d = _eager(_operators.products.depthwise_conv2d)
fully_connected = _eager(_operators.products.fully_connected)
matmul = _eager(_operators.products.matmul)

global_average_pool2d = _eager(_operators.reduction.global_average_pool2d)
global_max_pool2d = _eager(_operators.reduction.global_max_pool2d)
max = _eager(_operators.reduction.max)
mean = _eager(_operators.reduction.mean)
min = _eager(_operators.reduction.min)
softmax = _eager(_operators.reduction.softmax)
sum = _eager(_operators.reduction.sum)

concat = _eager(_operators.regions.concat)
pad = _eager(_operators.regions.pad)
slice = _eager(_operators.regions.slice)
split = _eager(_operators.regions.split)
stack = _eager(_operators.regions.stack)
unstack = _eager(_operators.regions.unstack)

resize = _eager(_operators.resizing.resize)

# NumPy's names for the same functions.
clip = clamp
concatenate = concat
