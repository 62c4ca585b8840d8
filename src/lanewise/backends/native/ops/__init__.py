"""A file for each family of operators, with its kernels' arguments, its kernels and its lowerings."""
