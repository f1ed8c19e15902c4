"""Conversion and transfer of nested data: dtypes, devices, arrays and frames."""
