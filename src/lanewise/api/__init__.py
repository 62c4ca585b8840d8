"""The ways in: model files, single operators and eager calls."""
