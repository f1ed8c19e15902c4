"""Moving and converting nested data: dtypes, devices, arrays and frames."""
